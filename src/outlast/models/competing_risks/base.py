"""The base class of regressions that predict cumulative incidence."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.data.encoding import Frame
from outlast.data.outcome import Outcome, as_competing_outcome, as_outcome, get_cause_number
from outlast.io.input_types import ArrayLike, TableLike
from outlast.metrics.ranking import concordance
from outlast.models.competing_risks.distribution import IncidenceDistribution
from outlast.models.missing_outcomes import skip_missing_outcomes
from outlast.models.prediction import CompetingRisksMixin
from outlast.models.regression.survival import SurvivalRegression
from outlast.numerics.arrays import Matrix, Vector
lazy from outlast.models.regression.equation.response import ResponseFormulas
lazy from outlast.models.regression.population_means import CurveFunction


class CompetingRisksRegression[Distribution: IncidenceDistribution](
    SurvivalRegression[Distribution], CompetingRisksMixin
):
    outcome_features = frozenset({"delayed entry", "competing risks"})
    requires_competing_risks: ClassVar[bool] = True

    @property
    def causes_(self) -> tuple[str, ...]:
        """The labels of the causes whose incidence the model gives."""
        return self.outcome_columns_.causes

    def predict_cumulative_incidence(
        self, X: TableLike, times: ArrayLike, cause: object = None, strata: ArrayLike = None, offset: ArrayLike = None
    ) -> Matrix:
        """Return the probability of having had `cause`, as subjects by times. With survival, the causes sum to 1."""
        distribution = self._build_distribution(X, strata, offset)
        return distribution.compute_incidence(step_function.check_times(times), self._get_cause_index(cause))

    def predict(  # type: ignore[override]  # `cause` is the third argument in released programs
        self, X: TableLike, strata: ArrayLike = None, cause: object = None, offset: ArrayLike = None
    ) -> Vector:
        """Return a risk score; higher means an earlier event. With `cause`, it is that cause's mean incidence.

        For a cohort with competing death, `cause` is by default its outcome.
        """
        if (cause := self._resolve_cause(cause)) is None:
            return super().predict(X, strata, offset)
        return self._compute_mean_incidence(cause, self._build_distribution(X, strata, offset))

    def explain_prediction(  # type: ignore[override]  # the arguments are those of `predict`
        self, X: TableLike, strata: ArrayLike = None, cause: object = None, offset: ArrayLike = None
    ) -> pd.DataFrame:
        """Return rows by covariates. A row sums to `predict` with the same arguments, less `attrs["constant"]`."""
        if (cause := self._resolve_cause(cause)) is None:
            return super().explain_prediction(X, strata, offset)
        return self._explain_risk(X, strata, offset, partial(self._compute_mean_incidence, cause))

    @skip_missing_outcomes
    def score(  # type: ignore[override]
        self,
        X: TableLike,
        y: ArrayLike = None,
        strata: ArrayLike = None,
        sample_weight: ArrayLike = None,
        cause: object = None,
        offset: ArrayLike = None,
    ) -> float:
        """Return Harrell's concordance for the first event or, with `cause`, Wolbers' for that cause; within strata."""
        if (cause := self._resolve_cause(cause)) is None:
            return super().score(X, y, strata, sample_weight, offset)
        X, y = self._prepare_scoring(X, y)
        frame = Frame(X)
        return concordance(
            as_outcome(y, competing=True),
            self.predict(X, strata, cause, offset),
            cause=cause,
            strata=self.model_.roles.read_strata(frame, strata, frame.row_count, needs_baseline=False),
            sample_weight=frame.resolve_column(sample_weight, "sample_weight"),
        )

    def _select_curves(self, cause: object) -> tuple[object, CurveFunction]:
        if (cause := self._resolve_cause(cause)) is None:
            return super()._select_curves(None)
        return cause, partial(self.distribution_type.compute_incidence, cause=self._get_cause_index(cause))

    def _describe_survival(self) -> list[str]:
        if len(self.causes_) < 2:
            return []
        return ["Survival is free of every cause. For the cumulative incidence of one, pass cause=."]

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        distribution = self._create_reference_distribution()
        shares = distribution.component_shares.tolist()
        parts = np.arange(len(self.parts_)).reshape(len(shares), -1).tolist()
        curves = [f"np.exp(-{' - '.join(f'H[{part}]' for part in row)})" for row in parts]
        survival = " + ".join(f"{share!r} * {curve}" for share, curve in zip(shares, curves, strict=True))
        predictions, incidence = {"survival": curves[0] if len(shares) == 1 else survival}, None
        if len(self.causes_) == 1:
            predictions[f"incidence_{self.causes_[0]}"] = f"1 - {predictions['survival']}"
        elif self.causes_:
            incidence = {
                "causes": list(self.causes_),
                "classes": [{"share": share, "parts": row} for share, row in zip(shares, parts, strict=True)],
                "grids": [
                    {"stratum": stratum, "times": distribution.list_integration_times(code).tolist()}
                    for code, stratum in enumerate(self._list_strata())
                ],
            }
        return replace(super()._build_response_formulas(times), predictions=predictions, incidence=incidence)

    def _compute_mean_incidence(self, cause: object, distribution: Distribution) -> Vector:
        return distribution.compute_incidence(self.model_.typical_times, self._get_cause_index(cause)).mean(axis=1)

    def _read_outcome(self, y: ArrayLike, row_count: int) -> Outcome:
        return super()._read_outcome(as_competing_outcome(y) if self.requires_competing_risks else y, row_count)

    def _get_cause_index(self, cause: object) -> int:
        return 0 if cause is None and len(self.causes_) == 1 else get_cause_number(self.causes_, cause) - 1
