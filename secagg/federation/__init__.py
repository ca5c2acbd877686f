"""The federation's TOML file and what it means. Nothing here uses the network."""
