"""Identities, the signed envelope around every message, and the sealing of uploads."""
