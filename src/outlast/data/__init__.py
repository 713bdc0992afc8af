"""Outcomes, risk sets, step functions, covariate encoding, imputation and cohorts."""
