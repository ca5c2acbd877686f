"""A federation's named sums, apart from how they travel: what is asked for, and what is sent."""
