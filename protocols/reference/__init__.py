"""A second implementation of spec.md, for reading and for tests. It is not for deployment.

Read `ring`, `wire`, `client`, `checker` and `site`, in that order. Labels are those of spec.md.
`v2` does the same for spec-2.md, on top of these.
"""
