"""What every protocol shares, and a package for each protocol's own exchanges."""
