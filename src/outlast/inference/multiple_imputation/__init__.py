"""Multiple imputation of covariates, compatible with the outcome model, and pooling of the fits."""
