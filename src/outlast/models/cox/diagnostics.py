"""A fitted Cox model on a table and its outcome: residuals, and tests of the assumptions."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from outlast.data.encoding import Frame
from outlast.data.encoding.variables import count_missing
from outlast.data.imputation.subjects import fill_subject_constants
from outlast.data.outcome import as_outcome
from outlast.data.sample import Sample
from outlast.data.time_spline import TimeSpline
from outlast.errors import InputError
from outlast.inference.config import FitConfig
from outlast.inference.covariates import Covariates
from outlast.inference.dataset import RoleArguments
from outlast.inference.results import RegressionResult
from outlast.inference.time_effects import list_time_spline_terms
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.models.cox import assumptions
from outlast.models.cox.likelihood import CoxLikelihood
from outlast.models.cox.residuals import compute_residuals
from outlast.models.cox.time_spline_likelihood import TimeSplineLikelihood
from outlast.models.missing_outcomes import apply_missing_option
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import argsort_by_group, invert_permutation
from outlast.numerics.sparse_matrix import SparseMatrix, centre_sparse_columns

MIN_SIMULATED_RATIO = 0.01  # covariates per event, above which p-values are calibrated by simulation
MIN_DISTINCT_VALUES = 3  # for a test of linearity


@dataclass(frozen=True)
class Diagnostics:
    """Row i of `likelihood` is row `table_rows[i]` of a table with `row_count` rows."""

    model: RegressionResult
    likelihood: CoxLikelihood
    table_rows: Index
    row_count: int
    is_corrected: bool

    @property
    def coef(self) -> Vector:
        """The maximum-likelihood coefficients, as in R, unless they are infinite."""
        part = self.model.parts[0]
        return (part.estimates if part.mle.is_infinite.any() else part.mle).coef

    def compute_residuals(self, kind: str) -> Matrix | pd.DataFrame:
        """A row that was left out has NaN."""
        residuals = compute_residuals(
            kind, self.likelihood, self.coef, self.model.columns.fitted_names, self.table_rows
        )
        if isinstance(residuals, pd.DataFrame):
            return residuals
        by_row = np.full((self.row_count, *residuals.shape[1:]), np.nan)
        by_row[self.table_rows] = residuals
        return by_row

    def test_proportional_hazards(self, transform: str) -> pd.DataFrame:
        fitted = self.model.columns
        changing_terms = list_time_spline_terms(fitted)
        terms = {name: span for name, span in fitted.terms.items() if len(span) and name not in changing_terms}
        if not terms:
            raise InputError("Every term is in time_splines, so none assumes proportional hazards; use test_terms.")
        return self._run_tests(assumptions.build_time_scorer(self._tested_likelihood, transform), terms)

    def test_linearity(self) -> pd.DataFrame:
        fitted, X = self.model.columns, self._tested_likelihood.X
        names = [
            term.name
            for term in fitted.encoder.terms
            if len(term.factors) == len(positions := fitted.terms[term.name]) == 1
            and len(np.unique(X[:, positions])) >= MIN_DISTINCT_VALUES
        ]
        if not names:
            raise InputError("The model has no numeric covariate, entered as a straight line, whose linearity to test.")
        scorer = assumptions.build_square_scorer(np.concatenate([fitted.terms[name] for name in names]))
        return self._run_tests(scorer, {name: np.array([index]) for index, name in enumerate(names)})

    @cached_property
    def _tested_likelihood(self) -> CoxLikelihood:
        likelihood = self.likelihood
        return likelihood.approximate_by_steps() if isinstance(likelihood, TimeSplineLikelihood) else likelihood

    def _run_tests(self, scorer: assumptions.Scorer, terms: dict[str, Index]) -> pd.DataFrame:
        likelihood, part, true_coef = self._tested_likelihood, self.model.parts[0], None
        has_sampling_weights = likelihood.sample.robust and likelihood.sample.weights is not None
        if self.is_corrected and (likelihood.covariates_per_event > MIN_SIMULATED_RATIO or has_sampling_weights):
            spread = float(linalg.matvec(likelihood.design.X, part.estimates.coef).std())
            true_coef = part.estimates.coef * min(part.overfitting.signal / max(spread, 1e-300), 1.0)
        return assumptions.run_score_tests(scorer, terms, likelihood, self.coef, true_coef)


def read_diagnostics(
    model: RegressionResult, frame: Frame, y: ArrayLike, roles: RoleArguments, config: FitConfig, efron: bool
) -> Diagnostics:
    fitted, drops_rows = model.columns, config.missing == "drop"
    outcome = as_outcome(apply_missing_option(y, "drop") if drops_rows else y, frame.row_count)
    if not drops_rows:
        frame = fill_subject_constants(frame, outcome)[0]
    weights = frame.resolve_column(roles["sample_weight"], "sample_weight")
    sample = Sample(
        outcome,
        weights=None if weights is None else columns.read_weights(weights, frame.row_count),
        strata=model.roles.read_strata(frame, roles["strata"], frame.row_count, needs_baseline=False),
        offset=model.roles.read_offset(frame, roles["offset"]),
        periods=None if isinstance(fitted.periods, TimeSpline) else fitted.periods,
        robust=model.robust,
    )
    is_used = sample.row_weights > 0
    if outcome.missing_mask is not None:
        is_used &= ~outcome.missing_mask
    # A level can have been lost to the fit with the rows that it left out.
    with columns.allow_unseen_levels() if drops_rows or not is_used.all() else nullcontext():
        if drops_rows:
            is_used &= ~count_missing(fitted.encoder.read_values(frame, allow_sparse=True)).row_mask
        centred = fitted.read_centred(frame)
    rows = np.flatnonzero(is_used)
    order = argsort_by_group(outcome.time[rows], None if sample.strata is None else sample.strata[rows])
    sample = sample.select_rows(rows[order])
    sample.outcome.require_events()
    if isinstance(centred, SparseMatrix):
        centred, _, variance, max_deviation = centre_sparse_columns(centred.entries.rows[rows], order)
    else:
        centred, _, variance, max_deviation = linalg.centre_columns(
            centred if is_used.all() else centred[rows], invert_permutation(order)
        )
    covariates = Covariates(
        centred, fitted.indices, variance[fitted.source], max_deviation[fitted.source], fitted.source
    )
    likelihood = CoxLikelihood(sample, covariates, efron)
    if isinstance(fitted.periods, TimeSpline):
        likelihood = TimeSplineLikelihood(sample, covariates, efron, spline=fitted.periods)
    return Diagnostics(model, likelihood, rows[order], frame.row_count, config.correction is not None)
