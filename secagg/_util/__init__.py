"""Small helpers that know nothing of rounds or of encryption schemes."""
