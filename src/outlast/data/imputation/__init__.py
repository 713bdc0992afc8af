"""Imputation of missing covariates, for fitting and for prediction."""
