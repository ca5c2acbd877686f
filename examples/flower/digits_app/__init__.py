"""An ordinary Flower app. The lines that end in `# secagg` add secure aggregation to it."""
