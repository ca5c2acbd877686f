"""A stock Flower app, but for the lines marked `secagg`."""
