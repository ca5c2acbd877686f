"""Identities, and the bytes of every message of a round."""
