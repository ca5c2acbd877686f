"""A round's configuration, parameters, messages and arithmetic. The roles put them to work.

protocols/spec.md is the specification. Comments cite its checks by label, as in [E4], and its
formulas by section, as in spec §4.
"""
