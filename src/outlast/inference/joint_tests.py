"""Wald tests of several coefficients at once, from the corrected and pooled estimates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from outlast.data.encoding.term_names import TermNameIndex
from outlast.errors import InputError, format_list
from outlast.inference import summary
from outlast.inference.constraints import RANK_TOLERANCE, Constraint
from outlast.inference.estimates import Estimates, adjust_false_discovery
from outlast.inference.results import Part, RegressionResult
from outlast.inference.term_hypotheses import TermHypotheses
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector

FIXED_POINT_ITERATIONS = 30


class JointTest(NamedTuple):
    statistic: float
    df: int
    p: float


@dataclass(frozen=True)
class JointTests:
    """The tests of one `part` of `result`."""

    result: RegressionResult
    part: Part

    def test_constraint(self, constraint: Constraint) -> JointTest:
        """Return Wald's test or, without a joint covariance, Simes' combination of a spike-and-slab fit's p-values.

        In `constraint.indices`, the intercepts are before zero. Raise InputError if there is no test.
        """
        part, used = self.part, constraint.indices
        if involves_penalised_spline(part, used):
            return self._test_smooth_terms(constraint)
        if part.posterior is not None and constraint.weights is None and not summary.has_joint_covariance(part, used):
            coef, se, p_values = summary.select_tests(part, used, self.result.columns.names)
            statistic = float(coef[0] / se[0]) ** 2 if len(used) == 1 else np.nan
            return JointTest(statistic, len(used), float(adjust_false_discovery(p_values).min()))
        indices, estimates = summary.get_tested(part)
        rows = np.append(np.arange(-estimates.intercept_count, 0), indices)
        if len(untested := np.setdiff1d(used, rows)):
            names = format_list(self.result.columns.names[index] for index in untested)
            raise InputError(f"The penalised {names} have no covariance. Name them in unpenalized=, and fit again.")
        tested = estimates.combine(constraint.expand_weights(rows))
        return compute_wald_test(tested, select_missing_information(part, used), self.result.counts.imputations)

    def test_by_name(self, intercept_names: Sequence[str], terms: str | Sequence[str]) -> pd.Series:
        """Test that all the coefficients of `terms` are zero. `intercept_names` are those with standard errors."""
        part, fitted = self.part, self.result.columns
        terms = [terms] if isinstance(terms, str) else list(terms)
        testable = summary.get_tested(part)[0] if part.posterior is None else part.indices
        is_estimated, is_testable = (np.isin(fitted.indices, indices) for indices in (part.indices, testable))
        names = [*intercept_names, *(fitted.names[index] for index in testable)]
        rows_by_name = dict(zip(names, np.append(np.arange(-len(intercept_names), 0), testable).tolist(), strict=True))
        lookup = TermNameIndex(list(rows_by_name | fitted.terms))
        selected: set[int] = set()
        for term in terms:
            name = lookup.names[lookup.require(term, " among the terms")]
            if name not in fitted.terms:
                selected.add(rows_by_name[name])
            elif is_testable[positions := fitted.terms[name][is_estimated[fitted.terms[name]]]].all():
                selected.update(fitted.indices[positions].tolist())
        if not selected:
            raise InputError(
                f"There is nothing to test: {format_list(terms) or 'no term'} has no coefficient with a standard error."
            )
        return pd.Series(self.test_constraint(Constraint(np.array(sorted(selected))))._asdict(), name=" + ".join(terms))

    def tabulate_terms(self) -> pd.DataFrame:
        """Return a row for each of `TermHypotheses`."""
        hypotheses = dict(iter(TermHypotheses(replace(self.result.columns, indices=self.part.indices))))
        rows = [self._test_if_possible(constraint) for constraint in hypotheses.values()]
        return pd.DataFrame(rows, list(hypotheses), JointTest._fields).astype(JointTest.__annotations__)

    def _test_smooth_terms(self, constraint: Constraint) -> JointTest:
        """Test `constraint` on the curves' smoothest components. See `smooth_terms`."""
        part, smooth = self.part, self.part.smooth
        assert smooth is not None
        if (constraint.indices < 0).any():
            raise InputError("A penalised spline cannot be tested together with an intercept; test them separately.")
        weights, untested = constraint.expand_weights(part.indices), smooth.untested_directions
        weights /= np.linalg.norm(weights, axis=1, keepdims=True)
        _, sizes, directions = np.linalg.svd(weights - weights @ untested.T @ untested, full_matrices=False)
        if not len(directions := directions[sizes > 100 * RANK_TOLERANCE]):
            raise InputError("The roughest components of a penalised spline have no test; test the whole term.")
        directions[:, ~weights.any(axis=0)] = 0.0
        fractions = select_missing_information(part, constraint.indices)
        return compute_wald_test(smooth.tested.combine(directions), fractions, self.result.counts.imputations)

    def _test_if_possible(self, constraint: Constraint) -> JointTest:
        if len(constraint.indices) == 1 and not involves_penalised_spline(self.part, constraint.indices):
            statistic, p = self._single_tests[:, constraint.indices[0]].tolist()
            return JointTest(statistic, 1, p)
        try:
            return self.test_constraint(constraint) if constraint.df else JointTest(np.nan, 0, np.nan)
        except InputError:  # the covariance was not estimated, or the model's file left it out
            return JointTest(np.nan, constraint.df, np.nan)

    @cached_property
    def _single_tests(self) -> Matrix:
        """The statistic and the p-value of each column, computed at once for the sake of a wide model."""
        part, tests = self.part, np.full((2, len(self.result.columns.names)), np.nan)
        statistics = summary.compute_coefficient_statistics(part)
        tests[:, part.indices] = (statistics["coef"] / statistics["se"]) ** 2, statistics["p"]
        if part.tested is not None or part.estimates.has_covariance:
            indices, estimates = summary.get_tested(part)
            tests[0, indices] = estimates.z[estimates.intercept_count :] ** 2
        return tests


def involves_penalised_spline(part: Part, indices: Index) -> bool:
    return part.smooth is not None and bool(np.isin(indices, part.indices[part.smooth.is_penalised]).any())


def select_missing_information(part: Part, indices: Index) -> Vector:
    return part.missing_information[np.isin(part.indices, indices)] if len(part.missing_information) else np.zeros(0)


def compute_wald_test(tested: Estimates, missing_information: Vector, imputation_count: int) -> JointTest:
    """Test that all of `tested` are zero. The p-value is from an F test where the variance is uncertain."""
    factor, df, statistic = linalg.cholesky(tested.sampling_covariance), float(np.median(tested.df)), np.nan
    if factor is not None and not tested.is_infinite.any():
        statistic = float(tested.coef @ linalg.solve_cholesky(factor, tested.coef))
    if (count := len(tested.coef)) == 1:
        return JointTest(statistic, 1, float(tested.p[0]))
    if len(missing_information):
        statistic /= _compute_inverse_inflation(missing_information, (count - 1) / (imputation_count - 1))
    return JointTest(
        statistic, count, float(chdtrc(count, statistic) if df > 1e9 else fdtrc(count, df, statistic / count))
    )


def _compute_inverse_inflation(fractions: Vector, dimension_ratio: float) -> float:
    """Return by how much the inverse of a pooled covariance is too large, from the noise in its between-table part.

    That part is a Wishart matrix with `fractions` of the total variance, and `dimension_ratio` dimensions for each
    degree of freedom. The mean inverse solves the Marchenko-Pastur equation. Unlike the usual D1 statistic, this does
    not assume that every coefficient has the same missing information.
    """
    factors = np.ones(len(fractions))
    for _ in range(FIXED_POINT_ITERATIONS):
        factors = 1 / (1 - fractions + fractions / (1 + dimension_ratio * np.mean(fractions * factors)))
    return float(factors.mean())


def describe_tests(result: RegressionResult, table: pd.DataFrame) -> list[str]:
    """Return the notes below a table of term tests."""
    sentence = "The joint tests are Wald tests"
    if any(part.overfitting.method != "none" for part in result.parts):
        sentence += ", corrected for overfitting"
    if result.counts.imputations:
        sentence += f", pooled over {result.counts.imputations} imputations"
    notes = [f"{sentence}. A covariate's row tests every term that involves it, with its interactions."]
    if any(part.smooth is not None for part in result.parts):
        notes[0] += " A penalised spline is tested on its smoothest components, without their penalty."
    if table["p"].isna().any():
        notes.append("A row without a p-value has coefficients that are not estimable, infinite, or penalised.")
    if (table["statistic"].isna() & table["p"].notna()).any():
        notes.append("A row without a statistic has Simes' combination of its coefficients' p-values.")
    return notes
