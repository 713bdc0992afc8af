"""Deep survival models, after Miscouridou, Perotte, Elhadad and Ranganath, "Deep survival analysis: nonparametrics and
missingness" (2018). A network reads covariate values and missingness masks, and its head gives the survival curve."""

from outlast.models.deep.caching import enable_compilation_cache
from outlast.models.deep.deep_survival import DeepSurvival
from outlast.models.deep.latent_survival import LatentSurvival

__all__ = ["DeepSurvival", "LatentSurvival"]

enable_compilation_cache()
