"""The result of a regression, as plain data. A model file holds these records."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from outlast.data.roles import ColumnRoles
from outlast.data.target import Target
from outlast.inference.estimates import Estimates
from outlast.inference.fitted_columns import FittedColumns
from outlast.inference.lasso.record import PenaltyPath
from outlast.inference.parameters import Parameters
from outlast.io.notes import Note
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

type CorrectionMethod = Literal["replica", "bootstrap", "cavity", "none"]
type PredictorKind = Literal["fit", "ridge", "spike-slab"]


@dataclass(frozen=True)
class Overfitting:
    """The overfitting of one linear predictor, and its correction.

    Attributes:
        method: The correction that ran; "cavity" is that of a spike-and-slab fit.
        zeta: Covariates per patient, p / N.
        kappa: The slope of the maximum-likelihood coefficients on the true ones; infinite if they do not exist, and 1
            with no correction. Under ridge, it is the slope of the ridge fit.
        v: The standard deviation of the noise in a new patient's maximum-likelihood predictor.
        signal: The standard deviation of the true linear predictor.
        detectable: False if the covariates together show no association with the outcome.
        stabilised_kappa: The slope of the fit that was corrected, by which it was divided to give `coef_`.
        assumptions: What the method assumes, or why none ran.
        p_any_signal: Under a penalty, the p-value of a test that no penalised covariate has any effect.
        is_stabilised: Whether the correction started from a lightly penalised fit, not from maximum likelihood.
        is_subsampled: Whether the bootstrap resampled the study's rows, and simulated no outcomes.
    """

    method: CorrectionMethod
    zeta: float
    kappa: float
    v: float
    signal: float
    detectable: bool
    stabilised_kappa: float
    assumptions: str
    p_any_signal: float = math.nan
    is_stabilised: bool = False
    is_subsampled: bool = False


@dataclass(frozen=True)
class TestedSubset:
    """The coefficients of a penalised fit that have standard errors, by their `positions` in `Part.indices`."""

    positions: Index
    estimates: Estimates


@dataclass(frozen=True)
class SmoothTerms:
    """The penalised splines of one linear predictor. Arrays over columns follow `Part.indices`.

    Attributes:
        column_counts, effective_df: For each of `names`, its columns and its effective degrees of freedom.
        is_penalised: Marks the columns on which a penalty depends.
        untested_directions: Unit rows that span the curves' roughest components, which no test involves.
        tested: The coefficients with only those components penalised, on the likelihood's own scale.
    """

    names: tuple[str, ...]
    column_counts: Index
    effective_df: Vector
    is_penalised: Mask
    untested_directions: Matrix
    tested: Estimates


@dataclass(frozen=True)
class BlockPrior:
    """The spike-and-slab prior that was estimated for one block of columns.

    Attributes:
        background_sd: The standard deviation of the block's dense contribution to the linear predictor.
        expected_effect_count: The expected number of its columns with an effect beyond that background.
    """

    name: str
    column_count: int
    background_sd: float
    expected_effect_count: float


@dataclass(frozen=True)
class SparsePosterior:
    """The tests of a spike-and-slab fit. `se`, `p`, `inclusion_probability` and `credible_sets` follow `Part.indices`.

    Attributes:
        se: The standard errors; NaN where they are withheld.
        p: The p-values; NaN where they are withheld. They are not a function of coef / se alone.
        inclusion_probability: The posterior probability of an effect beyond the background; NaN if unpenalised.
        credible_sets: A code from 0 for each group of one or more columns that hold one effect between them, and that
            the data cannot tell apart; -1 for a column in no such group.
        set_p: The p-value of each credible set as a whole.
        df: The degrees of freedom of the intervals coef +- t se; infinite for the normal distribution.
    """

    se: Vector
    p: Vector
    inclusion_probability: Vector
    credible_sets: Index
    set_p: Vector
    df: float
    priors: tuple[BlockPrior, ...]

    def divide_by(self, factor: float) -> Self:
        """Return the posterior of the coefficients divided by `factor`."""
        priors = tuple(replace(prior, background_sd=prior.background_sd / abs(factor)) for prior in self.priors)
        return replace(self, se=self.se / abs(factor), priors=priors)

    def list_set_members(self) -> list[Index]:
        """Return the positions in each credible set, by decreasing inclusion probability."""
        positions = np.flatnonzero(self.credible_sets >= 0)
        positions = positions[np.argsort(-self.inclusion_probability[positions], kind="stable")]
        return [positions[self.credible_sets[positions] == code] for code in range(len(self.set_p))]


@dataclass(frozen=True)
class Part:
    """One linear predictor, on the scale of the summary.

    Attributes:
        label: Such as "cause 2". It is empty in a model that always has one predictor.
        indices: The estimated columns, as indices into `FittedColumns.names`.
        estimates: Any intercepts, where every covariate is zero, and then the coefficients.
        mle: The same before the correction; under a spike-and-slab prior, the posterior mean.
        shrinkage: The factor on the coefficients that calibrates predictions.
        alpha: The penalty of the fit that predictions use, if they use one.
        event_count: The number of events that the coefficients are set against.
        posterior: The tests of a spike-and-slab fit. Those in `tested` take precedence.
        predictor_kind: The source of predictions: the fit behind `estimates`, or another one.
        missing_information: The fraction of each coefficient's variance that is due to multiple imputation. It is
            empty without imputations, under a penalty, and in a model from a file of format 5 or earlier.
        smooth: The penalised splines, if there are any.
    """

    label: str
    indices: Index
    estimates: Estimates
    mle: Estimates
    tested: TestedSubset | None
    overfitting: Overfitting
    shrinkage: float
    alpha: float | None
    path: PenaltyPath | None
    event_count: int
    posterior: SparsePosterior | None = None
    predictor_kind: PredictorKind = "fit"
    missing_information: Vector = field(default_factory=lambda: np.zeros(0))
    smooth: SmoothTerms | None = None


@dataclass(frozen=True)
class Counts:
    """`patients` and `patient_events` count frequency weights, and count a repeated patient once."""

    rows: int
    patients: float
    event_rows: int
    patient_events: int
    incomplete_rows: int
    imputations: int


@dataclass(frozen=True)
class Recalibration:
    """The last refit of a model's predictor on another population.

    Attributes:
        slopes: The factor applied to each part's coefficients.
        slope_se: Their standard errors; NaN where a slope was fixed at 1.
        fingerprint: Totals that identify the outcome of those rows.
    """

    slopes: Vector
    slope_se: Vector
    fingerprint: tuple[float, ...]


@dataclass(frozen=True)
class RegressionResult:
    """A fitted regression.

    Attributes:
        target: The coding of an outcome without event times.
        auxiliary: What is reported beside the coefficients, on scales where its errors are about normal.
        parameters: The estimate of the true parameters, from which curves get their confidence intervals.
        predictor: The calibrated parameters that predictions use.
        score_model: Under a penalty, `predictor` as a model whose covariates are its own risk scores. It then gives
            the confidence intervals.
        period_shares: The share of the events in each period.
        typical_times: Evenly spaced quantiles of the event times, if risk is a mean over follow-up.
        statistics: Scalars that are particular to one model, such as a BIC.
    """

    columns: FittedColumns
    roles: ColumnRoles
    target: Target | None
    parts: tuple[Part, ...]
    auxiliary: Estimates
    parameters: Parameters
    predictor: Parameters
    score_model: Parameters | None
    period_shares: Vector
    typical_times: Vector
    log_likelihood: float
    null_log_likelihood: float
    robust: bool
    counts: Counts
    notes: tuple[Note, ...]
    statistics: frozendict[str, float]
    recalibration: Recalibration | None = None
