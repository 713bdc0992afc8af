"""The options of a deep estimator: their validation, and the configuration in which "auto" is resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from outlast.errors import InputError, check_integer, check_number, check_option
from outlast.io.files import PathLike
from outlast.models.deep import devices
from outlast.models.deep.heads import BASE_DISTRIBUTIONS, FLOW_PARAMETER_COUNTS
from outlast.numerics.arrays import Vector

type Auto = Literal["auto"]
type Bins = int | Sequence[float] | Vector | Auto
type BaseDistribution = Literal["weibull", "lognormal", "exponential"]
type Likelihood = Literal["categorical", "flow"] | BaseDistribution

MAX_SMALL_ROWS = 4000
MAX_MEDIUM_ROWS = 100_000
MAX_EPOCH_ROWS = 1 << 19  # an epoch samples this many rows from a larger data set
MIN_ACCELERATOR_STEPS = 64  # per epoch
MAX_ACCELERATOR_BATCH_FACTOR = 4
COMMON_DEFAULTS = frozendict(flow=("linear", "planar", "radial", "planar", "planar"), hidden=(64, 64))
PAPER_DEFAULTS = frozendict(
    bins=400, flow=("tanh", "linear"), hidden=(50, 50, 50), members=1, batch_size=1000, learning_rate=1e-3,
    weight_decay=0.0, dropout=0.0, masking=0.0,
)  # fmt: skip
# A large cohort without histories needs less regularisation, and its epochs are long.
LARGE_COHORT_LIMITS = frozendict(weight_decay=0.1, dropout=0.1, masking=0.02, patience=5)
# Histories identify their subjects, so they need full regularisation. Decay is per step, and batches are large.
HISTORY_DECAY_FACTOR = 4
HISTORY_PATIENCE = 3
OPTION_RANGES: frozendict[str, tuple[float, float]] = frozendict(
    members=(1, 100), batch_size=(1, 10**6), max_epochs=(1, 10**5), patience=(1, 10**5), latent_size=(1, 2000),
    latent_depth=(1, 6), learning_rate=(1e-9, np.inf), weight_decay=(0.0, 100.0), dropout=(0.0, 0.95),
    masking=(0.0, 0.95), smoothness=(1e-6, np.inf), outcome_weight=(1e-6, 1e9),
)  # fmt: skip
OPTIONS_WITHOUT_AUTO = ("max_epochs", "smoothness", "latent_size", "latent_depth")


@dataclass(frozen=True)
class DeepConfig:
    """The options, as the estimators document them. Only `bins` and `outcome_weight` can still be "auto"."""

    likelihood: Likelihood
    preset: Literal["paper"] | None
    bins: Bins
    smoothness: float
    flow: Sequence[str]
    base: BaseDistribution
    hidden: Sequence[int]
    members: int
    dropout: float
    masking: float
    weight_decay: float
    learning_rate: float
    batch_size: int
    max_epochs: int
    patience: int
    categorical: Sequence[str] | None
    checkpoint: PathLike | None
    random_state: int | np.random.Generator | None
    latent_size: int = 0
    latent_depth: int = 1
    outcome_weight: float | Auto = "auto"

    @property
    def is_paper(self) -> bool:
        return self.preset == "paper"


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def validate_options(options: Mapping[str, Any]) -> None:
    check_option("likelihood", options["likelihood"], ("categorical", "flow", *BASE_DISTRIBUTIONS))
    check_option("preset", options["preset"], (None, "paper"))
    check_option("base", options["base"], BASE_DISTRIBUTIONS)
    if not is_auto(options["flow"]):
        if np.ndim(options["flow"]) == 0:
            raise InputError("flow must be a list of layers, as in ('linear', 'planar').")
        for layer in np.asarray(options["flow"]).tolist():
            check_option("Each layer of flow", layer, tuple(FLOW_PARAMETER_COUNTS))
    if not is_auto(options["hidden"]):
        hidden = np.asarray(options["hidden"])
        if hidden.ndim != 1 or not 1 <= len(hidden) <= 20 or hidden.dtype.kind != "i" or hidden.min() < 1:
            raise InputError("hidden must list the sizes of 1 to 20 layers, as in (64, 64).")
    for name, (low, high) in OPTION_RANGES.items():
        if name not in options or (is_auto(options[name]) and name not in OPTIONS_WITHOUT_AUTO):
            continue
        if isinstance(low, int):
            check_integer(name, options[name], low, int(high))
        else:
            check_number(name, options[name], low, high, include_low=True, include_high=True)


def resolve_config(
    options: Mapping[str, Any],
    model_defaults: Mapping[str, float],
    row_count: int,
    is_cohort: bool,
    has_history: bool = False,
) -> DeepConfig:
    """Replace "auto" in validated `options` by the value for the preset, the estimator, the data and the device."""
    defaults: dict[str, Any] = {**COMMON_DEFAULTS, **model_defaults}
    if row_count > MAX_MEDIUM_ROWS:
        defaults |= {"members": 2, "batch_size": 4096 if is_cohort else 1024}
    else:
        defaults["batch_size"] = 256 if row_count > MAX_SMALL_ROWS else 128
    if devices.has_accelerator():
        defaults["batch_size"] = _scale_batch_size(defaults["batch_size"], row_count)
    if options["preset"] == "paper":
        defaults |= PAPER_DEFAULTS
    elif has_history and row_count > MAX_MEDIUM_ROWS:
        defaults |= {"weight_decay": HISTORY_DECAY_FACTOR * defaults["weight_decay"], "patience": HISTORY_PATIENCE}
    elif is_cohort and row_count > MAX_MEDIUM_ROWS:
        defaults |= {name: min(model_defaults[name], limit) for name, limit in LARGE_COHORT_LIMITS.items()}
    return DeepConfig(**{**options} | {name: value for name, value in defaults.items() if is_auto(options[name])})


def _scale_batch_size(cpu_size: int, row_count: int) -> int:
    """A small step takes an accelerator as long as a large one. Early stopping needs enough steps in each epoch."""
    factor = min(row_count, MAX_EPOCH_ROWS) // (MIN_ACCELERATOR_STEPS * cpu_size)
    return cpu_size << (min(max(factor, 1), MAX_ACCELERATOR_BATCH_FACTOR).bit_length() - 1)
