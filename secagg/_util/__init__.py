"""Plumbing that knows nothing of rounds or of encryption schemes."""
