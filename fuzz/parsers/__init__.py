"""The targets, by subject. Each module registers its own as it is imported."""
