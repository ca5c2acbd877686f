"""The audit log: a federation's records as a signed hash chain, and how to verify it."""
