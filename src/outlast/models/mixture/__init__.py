"""Cox models with a hidden variable: frailty, cure and latent classes."""
