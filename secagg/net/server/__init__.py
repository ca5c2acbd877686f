"""The aggregator's service: its routes, its series of rounds and its history."""
