"""Estimators of how much a fit inflates the true coefficients: replica theory, subsampling and simulation."""
