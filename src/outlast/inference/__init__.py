"""The regression pipeline: fitting, overfitting correction, imputation and calibration for any `Likelihood`."""
