"""The audit trail: a federation's records as a signed hash chain, and the checks of it."""
