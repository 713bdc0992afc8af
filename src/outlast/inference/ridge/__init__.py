"""Ridge regression and its replica correction."""
