"""Estimates as tables: the summary and contrasts."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from outlast.data import step_function
from outlast.data.encoding.term_names import TermNameIndex
from outlast.errors import InputError, format_list
from outlast.inference.estimates import Estimates, adjust_false_discovery
from outlast.inference.results import Part, SparsePosterior
from outlast.io.input_types import ArrayLike
from outlast.io.noted_frame import NotedFrame
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Matrix, Vector


class Ratio(NamedTuple):
    """The summary's column for exp(sign * coef), whose interval is shown. Without a `name`, that of `coef` is."""

    name: str | None
    sign: int = 1


def build_part_summary(part: Part, names: Sequence[str], ratio: Ratio, level: float) -> NotedFrame:
    """Return a row for each of `names`: any intercepts, then every column. One that was not estimated is empty."""
    count, posterior = part.estimates.intercept_count, part.posterior
    statistics = compute_part_statistics(part, ratio, level)
    # An intercept is a sure discovery, which would let the coefficients in too easily.
    p, padding = statistics["p"][count:], np.full(count, np.nan)
    statistics["p_adjusted"] = np.append(padding, adjust_false_discovery(p))
    if posterior is not None:
        set_numbers = np.where(posterior.credible_sets >= 0, posterior.credible_sets + 1, np.nan)
        statistics["inclusion_probability"] = np.append(padding, posterior.inclusion_probability)
        statistics["credible_set"] = np.append(padding, set_numbers)
    uncorrected = compute_statistics(part.mle, Ratio(None), level)
    if not part.mle.has_covariance and part.overfitting.method == "none":
        uncorrected["coef"][:] = np.nan
    statistics |= {f"{name}_uncorrected": uncorrected[name] for name in ("coef", "se", "p")}
    values = np.full((len(names), len(statistics)), np.nan)
    values[np.append(np.arange(count), count + part.indices)] = np.column_stack(list(statistics.values()))
    table = NotedFrame(values, index=pd.Index(names, name="term"), columns=list(statistics))
    if posterior is not None:
        table["credible_set"] = table["credible_set"].astype("Int64")
    return table


def compute_part_statistics(part: Part, ratio: Ratio, level: float) -> dict[str, Vector]:
    """Return `compute_statistics` for `part.estimates`, with the tests of a penalised fit where it has them."""
    count, posterior = part.estimates.intercept_count, part.posterior
    statistics = compute_statistics(part.estimates, ratio, level)
    if posterior is not None:
        coef = part.estimates.coef[count:]
        for name, values in _compute_t_statistics(coef, posterior.se, posterior.p, posterior.df, ratio, level).items():
            statistics[name][count:] = values
    if part.tested is not None:
        for name, values in compute_statistics(part.tested.estimates, ratio, level).items():
            statistics[name][count + part.tested.positions] = values
    return statistics


def compute_coefficient_statistics(part: Part) -> dict[str, Vector]:
    """Return the "coef", "se" and "p" of each of `part.indices`."""
    statistics = compute_part_statistics(part, Ratio(None), 0.95)
    return {name: statistics[name][part.estimates.intercept_count :] for name in ("coef", "se", "p")}


def compute_statistics(estimates: Estimates, ratio: Ratio, level: float) -> dict[str, Vector]:
    coef = np.where(estimates.is_infinite, np.copysign(np.inf, estimates.coef), estimates.coef)
    se, lower, upper, p = np.full((4, len(coef)), np.nan)
    if estimates.has_covariance:
        se, p = estimates.se, estimates.p
        lower, upper = estimates.compute_limits(step_function.check_fraction(level, "level"))
    return _label_statistics(coef, se, lower, upper, p, ratio)


def _compute_t_statistics(
    coef: Vector, se: Vector, p: Vector, df: float, ratio: Ratio, level: float
) -> dict[str, Vector]:
    distance = stdtrit(df, (1 + step_function.check_fraction(level, "level")) / 2) * se
    return _label_statistics(coef, se, coef - distance, coef + distance, p, ratio)


def _label_statistics(
    coef: Vector, se: Vector, lower: Vector, upper: Vector, p: Vector, ratio: Ratio
) -> dict[str, Vector]:
    if ratio.name is None:
        return {"coef": coef, "se": se, "ci_lower": lower, "ci_upper": upper, "p": p}
    with np.errstate(over="ignore"):
        value, lower, upper = np.exp([coef, lower, upper] if ratio.sign > 0 else [-coef, -upper, -lower])
    return {"coef": coef, "se": se, ratio.name: value, "ci_lower": lower, "ci_upper": upper, "p": p}


def _adjust_p_values(p: Vector, posterior: SparsePosterior | None) -> Vector:
    """A credible set is one hypothesis, whose adjusted p-value its members share. Each column counts as a test."""
    if posterior is None:
        return adjust_false_discovery(p)
    is_member = posterior.credible_sets >= 0
    hypothesis_p = np.append(np.where(is_member, np.nan, p), posterior.set_p)
    hypotheses = np.where(is_member, len(p) + posterior.credible_sets, np.arange(len(p)))
    test_count = int(np.count_nonzero(~np.isnan(hypothesis_p[hypotheses])))
    return adjust_false_discovery(hypothesis_p, test_count)[hypotheses]


def compute_ranking_p(part: Part) -> Vector:
    """Return the p-value of each of `part.indices`, or that of its credible set if it is the most probable member."""
    p = compute_coefficient_statistics(part)["p"]
    if part.posterior is not None:
        leading = [members[0] for members in part.posterior.list_set_members()]
        p[leading] = np.fmin(p[leading], part.posterior.set_p)
    return p


def build_credible_set_table(part: Part, names: Sequence[str]) -> pd.DataFrame:
    """Return a row for each credible set of a spike-and-slab `part`. `names` has every column."""
    posterior = part.posterior
    assert posterior is not None
    sets = posterior.list_set_members()
    adjusted = _adjust_p_values(compute_coefficient_statistics(part)["p"], posterior)
    index = pd.RangeIndex(1, len(sets) + 1, name="credible_set")
    table = {
        "members": pd.Series([tuple(names[i] for i in part.indices[members]) for members in sets], index, object),
        "inclusion_probability": np.minimum([posterior.inclusion_probability[members].sum() for members in sets], 1.0),
        "p": posterior.set_p,
        "p_adjusted": adjusted[[members[0] for members in sets]],
    }
    return pd.DataFrame(table, index)


def build_prior_table(posterior: SparsePosterior) -> pd.DataFrame:
    return pd.DataFrame(map(asdict, posterior.priors)).set_index("name").rename_axis("block")


def get_tested(part: Part) -> tuple[Index, Estimates]:
    """Return the columns of `part` that have a joint covariance, and their estimates."""
    if part.tested is not None:
        return part.indices[part.tested.positions], part.tested.estimates
    if not part.estimates.has_covariance:
        raise InputError(f"This needs a fit without a penalty. {part.overfitting.assumptions}")
    return part.indices, part.estimates


def compute_contrast(part: Part, names: Sequence[str], weights: ArrayLike, ratio: Ratio, level: float) -> pd.Series:
    """`names` has the intercepts of `part` that have standard errors, and then every column."""
    count = part.estimates.intercept_count if part.estimates.has_covariance else 0
    vector = _read_weights(weights, names, count)
    used = np.flatnonzero(vector)
    if part.posterior is not None and not has_joint_covariance(part, used):
        if len(used) > 1:
            raise InputError(
                f"A contrast of {format_list(names[int(row)] for row in used)} needs their covariance, which a "
                "spike-and-slab fit has only for unpenalised columns. Name them in unpenalized=, and fit again."
            )
        coef, se, p = select_tests(part, used, names)
        weight = vector[used]
        statistics = _compute_t_statistics(weight * coef, np.abs(weight) * se, p, part.posterior.df, ratio, level)
    else:
        indices, estimates = get_tested(part)
        rows = np.append(np.arange(count), count + indices)
        if len(unavailable := np.setdiff1d(used, rows)):
            listing = format_list(names[row] for row in unavailable)
            raise InputError(f"The contrast uses {listing}, which could not be estimated, or has no standard error.")
        statistics = compute_statistics(estimates.combine(vector[None, rows]), ratio, level)
    return pd.Series({name: float(values[0]) for name, values in statistics.items()}, name="contrast")


def compute_combination_statistics(
    part: Part, weights: Matrix, ratio: Ratio, level: float, is_uncorrected: bool = False
) -> dict[str, Vector]:
    """Return `compute_statistics` of each row of `weights`, which has a column for each column name.

    As in predictions, a column that was not estimated has a coefficient of zero. A combination has no standard error
    if one of its coefficients is penalised, or if the model's file left out their covariance.
    """
    estimates = part.mle if is_uncorrected else part.estimates
    if is_uncorrected:
        part = replace(part, estimates=estimates, tested=None, posterior=None)
    fitted_weights = weights[:, part.indices]
    coef = fitted_weights @ estimates.coef[estimates.intercept_count :]
    is_infinite = (fitted_weights != 0) @ estimates.is_infinite[estimates.intercept_count :]
    limits = np.where(weights.any(axis=1), np.nan, 0.0)
    coef[is_infinite | (weights.any(axis=1) & ~fitted_weights.any(axis=1))] = np.nan
    statistics = _label_statistics(coef, limits.copy(), limits.copy(), limits, np.full(len(coef), np.nan), ratio)
    for row in np.flatnonzero(fitted_weights.any(axis=1) & ~is_infinite):
        used = np.flatnonzero(fitted_weights[row])
        with suppress(InputError):
            combined = _combine_columns(part, part.indices[used], fitted_weights[row, used], ratio, level)
            for name, values in combined.items():
                statistics[name][row] = values[0]
    return statistics


def _combine_columns(part: Part, indices: Index, weights: Vector, ratio: Ratio, level: float) -> dict[str, Vector]:
    if part.posterior is not None and len(indices) == 1 and not has_joint_covariance(part, indices):
        position, posterior = np.searchsorted(part.indices, indices), part.posterior
        coef = weights * part.estimates.coef[part.estimates.intercept_count + position]
        se = np.abs(weights) * posterior.se[position]
        return _compute_t_statistics(coef, se, posterior.p[position], posterior.df, ratio, level)
    tested_indices, estimates = get_tested(part)
    if not np.isin(indices, tested_indices).all():
        raise InputError("A penalised coefficient has no covariance.")
    vector = np.append(np.zeros(estimates.intercept_count), weights @ (indices[:, None] == tested_indices))
    return compute_statistics(estimates.combine(vector[None]), ratio, level)


def _read_weights(weights: ArrayLike, names: Sequence[str], intercept_count: int) -> Vector:
    vector = np.zeros(len(names))
    if isinstance(weights, Mapping | pd.Series):
        lookup = TermNameIndex(names)
        for name, weight in weights.items():
            vector[lookup.require(name, " among the coefficients")] += weight
    else:
        start = 0 if np.size(weights) == len(names) else intercept_count  # a vector can leave out the intercepts
        vector[start:] = columns.read_finite_numbers(weights, "weights", len(names) - start)
    if not (vector.any() and np.isfinite(vector).all()):
        raise InputError("A contrast needs finite weights, not all of them zero.")
    return vector


def has_joint_covariance(part: Part, indices: Index) -> bool:
    return part.tested is not None and bool(np.isin(indices, part.indices[part.tested.positions]).all())


def select_tests(part: Part, indices: Index, names: Sequence[str]) -> tuple[Vector, Vector, Vector]:
    """Return the coefficients, standard errors and p-values of the columns `indices`, which must all be tested."""
    table = np.full((3, len(names)), np.nan)
    table[:, part.indices] = list(compute_coefficient_statistics(part).values())
    coef, se, p = table[:, indices]
    if np.isnan(p).any():
        listing = format_list(names[index] for index in indices[np.isnan(p)])
        reason = "It could not be estimated." if np.isnan(coef).any() else part.overfitting.assumptions
        raise InputError(f"There is no p-value for {listing}. {reason}")
    return coef, se, p
