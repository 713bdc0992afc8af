"""The questions put to a fitted regression's coefficients: tables, tests and contrasts."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.errors import InputError, format_list
from outlast.inference import summary
from outlast.inference.results import Part, RegressionResult
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.noted_frame import attach_notes
from outlast.io.parsing import columns
from outlast.models.covariate_estimator import CovariateEstimator
from outlast.numerics.arrays import Matrix, Vector
lazy from outlast.inference.joint_tests import JointTests, describe_tests
lazy from outlast.inference.partial_effects import (
    build_effect_grid,
    compute_effect_weights,
    list_modifiers,
    select_period,
)
lazy from outlast.inference.spline_contrasts import iterate_contrast_rows

PREVIEW_ROWS = 10


class CoefficientTables(CovariateEstimator[RegressionResult]):
    """The base class of `Regression` that reads its coefficients."""

    # What a model defines

    @property
    def notes_(self) -> tuple[str, ...]:
        raise NotImplementedError

    def get_ratio(self, part: int = 0) -> summary.Ratio:
        """Return what the exponential of a coefficient of this part means."""
        return summary.Ratio("hazard_ratio")

    def describe_ratio(self, part: int = 0) -> str:
        """Return the label of this part's effects in plots and reports."""
        return (self.get_ratio(part).name or "coefficient").replace("_", " ")

    def get_special_cases(self) -> Mapping[str, Mapping[int, float]]:
        """Return the other values of `distribution` that this fit contains, each as values of nuisance parameters."""
        return {}

    def list_excluded_columns(self, part: object) -> list[str]:
        """Return the names of the columns that the options leave out of this part."""
        return []

    def _get_intercept_names(self) -> list[str]:
        return ["(intercept)" if "intercept" in self.model_.columns.names else "intercept"]

    def _convert_auxiliary(self, limits: Matrix) -> dict[str, Vector]:
        """Convert each row of `model_.auxiliary` (estimate, lower, upper) to the scale that users see."""
        return {}

    # Tables and tests

    @property
    def parts_(self) -> tuple[str, ...]:
        """The labels of the linear predictors. A model that always has one has the label ""."""
        return tuple(part.label for part in self.model_.parts)

    def summary(self, level: float = 0.95, part: object = None) -> pd.DataFrame:
        """Return a row for each intercept and coefficient. The interval is that of the ratio, where there is one.

        Parameters
        ----------
        level : float, default=0.95
            The confidence level.
        part : str, optional
            One of `parts_`. By default the table has all of them, with rows named "PART: TERM".
        """
        tables = []
        for index in self._select_parts(part):
            fitted = self.model_.parts[index]
            names = self._list_row_names(fitted)
            if part is None and fitted.label:
                names = [f"{fitted.label}: {name}" for name in names]
            tables.append(summary.build_part_summary(fitted, names, self.get_ratio(index), level))
        if len(tables) == 1:
            return attach_notes(tables[0], self.notes_, level)
        ratios = dict.fromkeys(table.columns[2] for table in tables)
        widest = max(tables, key=lambda table: len(table.columns))
        return attach_notes(pd.concat(tables)[["coef", "se", *ratios, *widest.columns[3:]]], self.notes_, level)

    def summarize_effects(self, level: float = 0.95, part: object = None) -> pd.DataFrame:
        """Return `summary` with contrasts, such as "age 70 vs 60", in place of the basis coefficients of splines.

        A term that interacts with a spline is stated at the spline's reference value. This is the table that a
        notebook, the command line and the report show. Without splines or `poly`, it equals `summary`.
        """
        table, fitted = self.summary(level, part), self.model_.columns
        if not (rows := sorted(iterate_contrast_rows(fitted), key=lambda row: row.column)):
            return table
        weights = np.zeros((len(rows), len(fitted.names)))
        for vector, row in zip(weights, rows, strict=True):
            vector[list(row.weights)] = list(row.weights.values())
        is_replaced = np.isin(np.arange(len(fitted.names)), [column for row in rows for column in row.weights])
        order = np.argsort(np.append(np.flatnonzero(~is_replaced), [row.column for row in rows]), kind="stable")
        tables, start = [], 0
        for index in self._select_parts(part):
            estimated = self.model_.parts[index]
            statistics = summary.compute_combination_statistics(estimated, weights, self.get_ratio(index), level)
            if estimated.mle.has_covariance or estimated.overfitting.method != "none":
                mle = summary.compute_combination_statistics(estimated, weights, summary.Ratio(None), level, True)
                statistics |= {f"{name}_uncorrected": mle[name] for name in ("coef", "se", "p")}
            prefix = f"{estimated.label}: " if part is None and estimated.label else ""
            contrasts = pd.DataFrame(statistics, [prefix + row.label for row in rows])
            first = start + estimated.estimates.intercept_count
            retained = table.iloc[first : first + len(fitted.names)][~is_replaced]
            tables += [table.iloc[start:first], pd.concat([retained, contrasts]).iloc[order]]
            start = first + len(fitted.names)
        effects = attach_notes(pd.concat(tables).rename_axis("term"), ())
        effects.attrs = table.attrs
        return effects

    def parameter_summary(self, level: float = 0.95) -> pd.DataFrame:
        """Return what was estimated beside the coefficients, such as a shape or a cured fraction, with its interval."""
        auxiliary = self.model_.auxiliary
        statistics = summary.compute_statistics(auxiliary, summary.Ratio(None), level)
        limits = np.column_stack([auxiliary.coef, statistics["ci_lower"], statistics["ci_upper"]])
        with np.errstate(over="ignore"):
            rows = {
                name: row[[0, 2, 1]] if row[1] > row[2] else row
                for name, row in self._convert_auxiliary(limits).items()
            }
        table = pd.DataFrame.from_dict(rows, orient="index", columns=["estimate", "ci_lower", "ci_upper"])
        return table.rename_axis("parameter")

    def test(self, terms: str | Sequence[str], part: object = None) -> pd.Series:
        """Test that every coefficient of one or more `terms`, such as a category or a spline, is zero in one `part`.

        For several penalised coefficients of a spike-and-slab fit, `p` is Simes' combination, and `statistic` is NaN.
        """
        fitted = self.model_.parts[self.get_part_index(part)]
        return JointTests(self.model_, fitted).test_by_name(self._list_tested_intercepts(fitted), terms)

    def test_terms(self, part: object = None) -> pd.DataFrame:
        """Return a Wald test of each covariate and each interaction, as `anova` does in R's rms.

        The row "age" tests every term that involves age, and "age (nonlinear)", "age (interactions)" and
        "age (time-varying)" test those parts of its effect. The last row is "(all terms)". The tests use the corrected
        coefficients and all the imputations. A hypothesis whose coefficients have no standard errors has NaN.

        Parameters
        ----------
        part : str, optional
            One of `parts_`. By default the table has all of them, with rows named "PART: TERM".

        Returns
        -------
        DataFrame
            The chi-square `statistic`, its `df`, and `p`.
        """
        tables = []
        for index in self._select_parts(part):
            fitted = self.model_.parts[index]
            table = JointTests(self.model_, fitted).tabulate_terms()
            tables.append(table.add_prefix(f"{fitted.label}: ", axis=0) if part is None and fitted.label else table)
        table = pd.concat(tables).rename_axis("term")
        return attach_notes(table, describe_tests(self.model_, table))

    def contrast(self, weights: ArrayLike, level: float = 0.95, part: object = None) -> pd.Series:
        """Estimate a linear combination of one part's coefficients.

        `weights` is a mapping such as {"stage=III": 1, "stage=II": -1}, or a vector like `coef_`. In a spike-and-slab
        fit, a combination of several coefficients needs them all to be unpenalised.
        """
        index = self.get_part_index(part)
        fitted = self.model_.parts[index]
        names = [*self._list_tested_intercepts(fitted), *self.model_.columns.names]
        return summary.compute_contrast(fitted, names, weights, self.get_ratio(index), level)

    def estimate_partial_effect(
        self,
        X: TableLike,
        covariate: str,
        values: ArrayLike = None,
        reference: object = None,
        *,
        level: float = 0.95,
        part: object = None,
        time: float | None = None,
    ) -> pd.DataFrame:
        """Return the ratio at each of some values of a covariate against a reference value, the others being equal.

        It uses the coefficients of `summary`, and not the shrunk ones of predictions.

        Parameters
        ----------
        X : table
            Rows of covariates. If `covariate` interacts with others, the logarithm of the ratio is averaged over these
            rows, so pass one row or one subgroup for its own curve.
        covariate : str
            A column of `X`, whatever terms it enters.
        values : array-like, optional
            By default, every level of a category, or a grid from the 1st to the 99th percentile in `X`.
        reference : number or str, optional
            By default, the reference level, the lower of two values, or the median in `X`.
        level : float, default=0.95
            The confidence level of the pointwise intervals.
        part : str, optional
            One of `parts_`, if there are several.
        time : float, optional
            The time of the effect, if it has `periods` or `time_splines`.

        Returns
        -------
        DataFrame
            Indexed by value: the ratio, named as in `summary` (`hazard_ratio`, `odds_ratio`, ...) or else the
            `difference`, with `ci_lower` and `ci_upper`. `attrs["reference"]` has the reference.
        """
        index, fitted = self.get_part_index(part), self.model_.columns
        step_function.check_fraction(level, "level")
        variable = columns.NameIndex(self.columns_used_).require(str(covariate), " among the model's covariates")
        name, table = self.columns_used_[variable], self.read_values(X, allow_sparse=True)
        grid = build_effect_grid(fitted.encoder.variables[variable], table[:, variable], values, reference)
        weights = select_period(fitted, compute_effect_weights(fitted, table, variable, grid), time, name)
        ratio = self.get_ratio(index)
        statistics = summary.compute_combination_statistics(self.model_.parts[index], weights, ratio, level)
        shown = pd.DataFrame(statistics, grid.labels)[[ratio.name or "coef", "ci_lower", "ci_upper"]]
        notes = [f"The reference is {name} = {columns.format_label(grid.reference_label)}.", *grid.notes]
        if modifiers := list_modifiers(fitted, variable):
            names = format_list(self.columns_used_[modifier] for modifier in modifiers)
            notes.append(f"The effect depends on {names}, and is averaged over the rows of X.")
        if shown["ci_lower"].isna().any():
            notes.append("A row without an interval has coefficients that are not estimable, infinite, or penalised.")
        result = attach_notes(shown.rename(columns={"coef": "difference"}), notes, level)
        result.attrs |= {"reference": grid.reference_label, "level": level}
        return result

    def get_part_index(self, part: object) -> int:
        """Return the index of a part, given by its label, such as "cause 2", or by what follows the first word."""
        if part is None and len(self.parts_) == 1:
            return 0
        for labels in (self.parts_, [label.partition(" ")[2] for label in self.parts_]):
            if part is not None and (index := columns.NameIndex(labels).find(columns.format_label(part))) is not None:
                return index
        if self.parts_ == ("",):
            raise InputError(f"{self.title} has only one linear predictor; leave out part=.")
        raise InputError(f"part must be one of {format_list(self.parts_)}, not {part!r}.")

    def rank_coefficients(self, count: int, part: object = None) -> list[str]:
        """Return the `count` coefficients with the smallest p-values or, without those, the largest effects.

        The most probable member of a credible set ranks by the set's p-value, if that is smaller. The unpenalised
        columns of a spike-and-slab fit come first, since they were prespecified.
        """
        fitted, names = self.model_.parts[self.get_part_index(part)], self.model_.columns
        sources = names.source[np.searchsorted(names.indices, fitted.indices)]
        sizes = np.abs(fitted.estimates.coef[fitted.estimates.intercept_count :]) * np.sqrt(
            names.imputer.variance[sources]
        )
        p = summary.compute_ranking_p(fitted)
        is_penalised = (
            np.ones(len(p)) if fitted.posterior is None else ~np.isnan(fitted.posterior.inclusion_probability)
        )
        return [names.names[index] for index in fitted.indices[np.lexsort((-sizes, p, is_penalised))[:count]]]

    def _select_parts(self, part: object) -> Sequence[int]:
        return range(len(self.parts_)) if part is None else [self.get_part_index(part)]

    def _list_row_names(self, part: Part) -> list[str]:
        return [*self._get_intercept_names()[: part.estimates.intercept_count], *self.model_.columns.names]

    def _list_tested_intercepts(self, part: Part) -> list[str]:
        return self._get_intercept_names()[: part.estimates.intercept_count] if part.estimates.has_covariance else []

    def _build_preview(self) -> pd.DataFrame:
        table = self.summarize_effects()
        shown = [*table.loc[:, :"p"].columns.drop("se"), *table.columns.intersection(["inclusion_probability"])]
        preview = table[shown].dropna(axis=1, how="all")
        if len(table) <= PREVIEW_ROWS:
            return preview
        if self.parts_ == ("",) and table.index.equals(self.summary().index):
            names = self.rank_coefficients(PREVIEW_ROWS)
        else:
            names = list(table["p"].sort_values(kind="stable").index[:PREVIEW_ROWS])
        preview = preview[preview.index.isin(names)]
        preview.attrs["notes"] = (
            f"The {len(preview)} clearest of {len(table):,} effects; see summary().",
            *self.notes_,
        )
        return preview
