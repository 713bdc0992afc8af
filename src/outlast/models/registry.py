"""The list of estimators. It imports none of them, so the command line can read it without loading NumPy."""

from importlib import import_module
from typing import Any, NamedTuple


class ModelSpec(NamedTuple):
    """`name` is the class in the `outlast` namespace, and `command` its `--model` value, if it has one."""

    name: str
    command: str | None = None

    def import_class(self) -> Any:
        return getattr(import_module("outlast"), self.name)


# The keys are the tags in model files, and never change.
MODELS = frozendict(
    Cox=ModelSpec("Cox", "cox"),
    DeepSurvival=ModelSpec("DeepSurvival", "deep"),
    LatentSurvival=ModelSpec("LatentSurvival", "latent"),
    Parametric=ModelSpec("Parametric", "parametric"),
    CauseSpecificCox=ModelSpec("CauseSpecificCox", "cause-specific"),
    FineGray=ModelSpec("FineGray", "fine-gray"),
    MultiStateCox=ModelSpec("MultiStateCox", "multi-state"),
    LatentClassCox=ModelSpec("LatentClassCox", "latent-class"),
    FrailtyCox=ModelSpec("FrailtyCox", "frailty"),
    CureCox=ModelSpec("CureCox", "cure"),
    Logistic=ModelSpec("Logistic", "logistic"),
    Linear=ModelSpec("Linear", "linear"),
    Ordinal=ModelSpec("Ordinal", "ordinal"),
    Poisson=ModelSpec("Poisson", "poisson"),
    KaplanMeier=ModelSpec("KaplanMeier"),
    AalenJohansen=ModelSpec("AalenJohansen"),
    Turnbull=ModelSpec("Turnbull"),
    MeanCumulativeCount=ModelSpec("MeanCumulativeCount"),
    Ising=ModelSpec("Ising"),
    Potts=ModelSpec("Potts"),
)
