"""A second implementation of spec-2.md, for reading and for tests. It is not for deployment.

Read `primitives`, `messages`, `terms`, `encoding`, `shares`, `client`, `holder`, `intake` and
`aggregator`, in that order. Labels are those of spec-2.md.
"""
