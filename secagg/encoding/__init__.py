"""Turns an update into blocks of checked numbers, and decrypted blocks into a model (spec §4)."""
