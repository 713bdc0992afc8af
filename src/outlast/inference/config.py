"""The options of a regression, validated."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal, Self

import numpy as np

from outlast.data.encoding import Encoder
from outlast.errors import InputError, check_integer, check_option
from outlast.io.input_types import ArrayLike, TableLike
from outlast.numerics.arrays import Vector

type Correction = Literal["auto", "replica", "bootstrap"] | None
type Penalty = Literal["auto", "spike-slab", "ridge", "lasso", "elasticnet"] | None
type Alpha = Literal["auto", "unbiased"] | float
type Missing = Literal["impute", "indicator", "drop"]
type Imputations = Literal["auto"] | int
type ColumnSelection = str | int | Iterable[str | int] | None
type Blocks = Mapping[str, ColumnSelection] | None
type RandomState = int | np.random.Generator | None

SELECTING_PENALTIES = ("lasso", "elasticnet")


@dataclass(frozen=True)
class AlphaGrid:
    """The penalties of a path: `values`, or `count` of them, evenly spaced in log down to `min_ratio` of the first."""

    count: int = 100
    min_ratio: float | None = None
    values: Vector | None = None

    @classmethod
    def from_arguments(cls, alphas: int | ArrayLike, min_ratio: float | None) -> Self:
        """Validate the arguments of `fit_path`."""
        ratio: object = min_ratio
        if ratio is not None and not (isinstance(ratio, Real) and 0 < float(ratio) < 1):
            raise InputError(f"min_ratio must be a number between 0 and 1, not {min_ratio!r}.")
        if isinstance(alphas, int | np.integer):
            check_integer("alphas", alphas, 2, 10_000)
            return cls(int(alphas), min_ratio)
        try:
            values = np.asarray(alphas, dtype=float)
        except TypeError, ValueError:
            values = np.zeros(0)
        if not (values.ndim == 1 and len(values) and np.isfinite(values).all() and (values > 0).all()):
            raise InputError("alphas must be the number of penalties, or a list of penalties that are all above zero.")
        if min_ratio is not None:
            raise InputError("min_ratio applies only if alphas is a number of penalties; leave it out.")
        return cls(values=values)


@dataclass(frozen=True)
class FitConfig:
    """The estimator options that the pipeline reads. `Cox` documents them.

    Attributes:
        has_optional_intercept: Whether `- 1` in `formula` removes an intercept.
        allows_sparse: Whether the design can be a `SparseMatrix`.
        only_to_predict: Skip the work that affects the summary but not predictions, as cross-validation can.
        path_grid: Fit only the lasso path at these penalties, without tuning.
    """

    correction: Correction = "auto"
    penalty: Penalty = None
    alpha: Alpha = "auto"
    l1_ratio: float = 0.5
    covariance: TableLike = None
    unpenalized: ColumnSelection = None
    randomized: ColumnSelection = None
    blocks: Blocks = None
    formula: str | None = None
    categorical: Sequence[str] | None = None
    reference: Mapping[str, object] | None = None
    periods: Mapping[str, ArrayLike] | None = None
    time_splines: str | Sequence[str] | None = None
    time_knots: ArrayLike = None
    missing: Missing = "impute"
    imputations: Imputations = "auto"
    auxiliary: Sequence[str] | None = None
    robust: bool | None = None
    random_state: RandomState = 0
    has_optional_intercept: bool = False
    allows_sparse: bool = True
    only_to_predict: bool = False
    path_grid: AlphaGrid | None = None

    def __post_init__(self) -> None:
        check_option("correction", self.correction, ("auto", "replica", "bootstrap", None))
        check_option("missing", self.missing, ("impute", "indicator", "drop"))
        if isinstance(self.imputations, str):
            check_option("imputations", self.imputations, ("auto",))
        else:
            check_integer("imputations", self.imputations, 5, 1000)
        if isinstance(self.random_state, int):
            check_integer("random_state", self.random_state, 0, 2**64)
        self._check_penalty()
        self._check_blocks()
        if self.time_knots is not None and not self.has_time_splines:
            raise InputError("time_knots needs time_splines, the terms whose effects change with time.")
        if self.periods and self.has_time_splines:
            raise InputError("periods and time_splines cannot go together; list every changing effect in one of them.")

    @property
    def has_time_splines(self) -> bool:
        return self.time_splines is not None and np.size(self.time_splines) > 0

    @property
    def requests_penalty(self) -> bool:
        return self.penalty not in ("auto", None) or self.alpha != "auto"

    @property
    def selects_columns(self) -> bool:
        return self.penalty in SELECTING_PENALTIES

    @property
    def allows_spike_slab(self) -> bool:
        """Whether the options admit a spike-and-slab prior. `alpha` and `covariance` select ridge instead."""
        return self.penalty in ("auto", "spike-slab") and self.alpha == "auto" and self.covariance is None

    @property
    def uses_spike_slab(self) -> bool:
        """Whether a penalised fit has that prior. Under penalty="auto", any other `correction` is that of ridge."""
        is_requested = self.penalty == "spike-slab" or self.blocks is not None
        return self.allows_spike_slab and (is_requested or self.correction == "auto")

    def restrict_to_encoder(self, encoder: Encoder) -> Self:
        """Return the options for maximum likelihood if the model has no covariates or no intercept."""
        if encoder.variables and encoder.intercept:
            return self
        if not (encoder.variables or encoder.intercept):
            raise InputError("The formula has no covariates and no intercept; use '1' for the intercept alone.")
        for name in ("correction", "penalty", "alpha"):
            if encoder.variables and (value := getattr(self, name)) not in ("auto", None):
                raise InputError(
                    f"{name}={value!r} needs a model with an intercept. Remove '- 1' or '0 +' from the formula, or "
                    f"leave out {name}."
                )
        if encoder.variables and self.blocks is not None:
            raise InputError(
                "blocks needs a model with an intercept. Remove '- 1' or '0 +' from the formula, or leave out blocks."
            )
        return replace(self, correction=None, penalty=None, alpha="auto", covariance=None, blocks=None)

    def _check_penalty(self) -> None:
        check_option("penalty", self.penalty, ("auto", None, "spike-slab", "ridge", *SELECTING_PENALTIES))
        alpha: object = self.alpha
        l1_ratio: object = self.l1_ratio
        is_named = isinstance(alpha, str) and alpha in ("auto", "unbiased")
        if not (is_named or (isinstance(alpha, Real) and 0 < float(alpha) < np.inf)):
            raise InputError(f"alpha must be 'auto', 'unbiased' or a number above zero, not {alpha!r}.")
        if alpha != "auto" and self.penalty is None:
            raise InputError("alpha is the size of a penalty, so it cannot go with penalty=None.")
        if not (isinstance(l1_ratio, Real) and 0 <= float(l1_ratio) <= 1):
            raise InputError(f"l1_ratio must be a number from 0 to 1, not {l1_ratio!r}.")
        if self.penalty == "spike-slab" and not self.allows_spike_slab:
            raise InputError(
                "alpha and covariance go with ridge, not with penalty='spike-slab', whose prior is estimated from the "
                "data. Leave them out, or use penalty='ridge'."
            )
        if self.penalty == "spike-slab" and self.correction in ("replica", "bootstrap"):
            raise InputError(f"A spike-and-slab fit has no {self.correction} correction; use correction='auto'.")
        if self.selects_columns and (alpha == "unbiased" or self.covariance is not None):
            raise InputError(f"alpha='unbiased' and covariance go with ridge, not with penalty={self.penalty!r}.")
        if self.selects_columns and self.correction in ("replica", "bootstrap"):
            raise InputError(f"There is no {self.correction} correction after selection; use correction='auto'.")

    def _check_blocks(self) -> None:
        blocks: object = self.blocks
        if blocks is None:
            return
        if not (isinstance(blocks, Mapping) and blocks and all(isinstance(name, str) and name for name in blocks)):
            raise InputError("blocks must map each block's name to its columns, as in {'rna': ['TP53', 'MYC']}.")
        if not self.allows_spike_slab:
            raise InputError(
                "blocks needs penalty='auto' or 'spike-slab', without alpha or covariance. Change those options, or "
                "leave out blocks."
            )
