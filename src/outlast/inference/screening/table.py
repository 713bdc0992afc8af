"""The `screen` function, and its table of results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd
from scipy.sparse import diags_array
from scipy.special import ndtri

from outlast.data import step_function
from outlast.errors import format_count, format_list
from outlast.inference.estimates import Estimates, adjust_false_discovery, compute_inflation_factor, solve_skew
from outlast.inference.screening.inputs import ScreeningData, open_table, read_inputs
from outlast.inference.screening.methods import (
    MIN_INFLATION_TESTS,
    STRUCTURE_REMEDY,
    MethodResults,
    allows_mixed_model,
    check_method,
    is_inflated,
    run_method,
)
from outlast.inference.screening.p_values import check_null_fit
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.noted_frame import NotedFrame
from outlast.numerics.arrays import Vector
from outlast.numerics.parallel import Jobs, limit_workers
from outlast.replica import critical_sample_size

RATIO_COLUMNS = frozendict(cox="hazard_ratio", logistic="odds_ratio")
MAX_Z = 37.0  # beyond it, a p-value underflows


def screen(
    X: TableLike,
    y: ArrayLike,
    *,
    family: str = "auto",
    adjust: Sequence[str] | str | None = None,
    strata: ArrayLike | None = None,
    method: str = "auto",
    refit: int | Literal["auto"] = "auto",
    mixed_model: bool | Literal["auto"] = "auto",
    event_value: object = None,
    categorical: Sequence[str] | None = None,
    reference: Mapping[str, object] | None = None,
    q: float = 0.05,
    level: float = 0.95,
    n_jobs: Jobs = -1,
) -> pd.DataFrame:
    """Test each covariate in a regression of its own or, in a large table, by a score test.

    Parameters
    ----------
    X : table
        The covariates. A score scan reads a table from `read_plink` or `scan_parquet` a block of columns at a time.
    y : Outcome or array-like
        An `Outcome` for Cox regression, a column of two values for logistic, or any other numbers for linear.
    family : {"auto", "cox", "logistic", "linear"}, default "auto"
        The regression model. By default it is inferred from `y`.
    adjust : str or list of str, optional
        Columns of `X` that are in every fit, and are not screened.
    strata : array-like or str, optional
        For Cox regression, a column or the name of one in `X`.
    method : {"auto", "likelihood-ratio", "score"}, default "auto"
        "likelihood-ratio" fits each covariate, on the rows where it is not missing. "score" fits the adjusters once
        and gives each covariate a score test, with its mean where it is missing and a saddlepoint approximation in the
        tail; it has no mixed model. "auto" is "score" for 100 or more covariates, if they have 20 million values in
        over 10,000 rows, or 500 million values.
    refit : int or "auto", default "auto"
        How many covariates of a score scan get a full fit, from the smallest p-value up. "auto" is the number of
        discoveries, but from 20 to 1,000. A refit changes the estimate and its interval, and not `p`.
    mixed_model : bool or "auto", default "auto"
        Whether to allow for related samples and population structure, with a kinship computed from the screened
        columns. A missing value is then replaced by its column's mean. "auto" does so for genotypes: 50 or more
        variants from `read_plink`, or 100 or more columns of allele counts or dosages. A table of over 10,000 rows,
        or of a size to scan, gets it only if the plain tests are inflated. The limit is 10,000 rows, or else 100
        million values.
    event_value : scalar or list, optional
        The values of a yes/no outcome that mean yes. By default, the second in sorted order.
    categorical : list of str, optional
        Numeric columns to treat as categories.
    reference : dict, optional
        The reference level of each categorical column.
    q : float, default 0.05
        The false discovery rate of `discovery`, and the family-wise error rate of `beyond_chance`.
    level : float, default 0.95
        The confidence level of the intervals.
    n_jobs : int or None, default -1
        The number of cores to use; -1 is all. The result does not depend on it.

    Returns
    -------
    DataFrame
        A row per covariate, in the order of `X`. For a PLINK table it has `chromosome` and `position`. A score scan
        adds `refitted`, `score` and `score_variance`, and for PLINK `allele_frequency`. `attrs` holds:

        - `notes`, `family`, `method`, and `mixed_model`: whether one was used.
        - `inflation_factor`: the median chi-square statistic over its null value. `unadjusted_inflation_factor` is
          that without the mixed model.
        - `threshold`: the effect per standard deviation that any null covariate exceeds with probability `q` in a
          study of this many unrelated patients.

    Examples
    --------
    >>> import outlast as ol
    >>> study = ol.simulate.cox_study(200, 50)
    >>> len(ol.screen(study.X, study.y, adjust="x0"))
    49
    """
    q, level = step_function.check_fraction(q, "q"), step_function.check_fraction(level, "level")
    with limit_workers(n_jobs):
        frame = open_table(X)
        check_method(method, refit, mixed_model, frame)
        data, reader = read_inputs(frame, y, family, adjust, strata, event_value, categorical, reference)
        checks = check_null_fit(data)
        output = run_method(data, reader, checks, method, refit, mixed_model, q)
    is_t_test = data.family == "linear" and checks.cumulants is None and not output.is_mixed
    return _build_table(data, output, allows_mixed_model(frame), is_t_test, q, level)


def _build_table(
    data: ScreeningData, output: MethodResults, can_be_mixed: bool, is_t_test: bool, q: float, level: float
) -> pd.DataFrame:
    results, p = output.results, output.results.p
    test_count = int(np.count_nonzero(~np.isnan(p)))
    coef = np.where(np.isnan(p), np.nan, results.coef * data.outcome_sd)
    se = np.where(np.isfinite(coef), results.se * data.outcome_sd, np.nan)
    z, interval_z = (-ndtri(np.maximum(values, 1e-300) / 2) for values in (p, results.interval_p))
    lower, upper = _compute_limits(coef, se, None if is_t_test else interval_z, results.residual_df, level)
    columns = {"coef": coef, "se": se}
    if data.family in RATIO_COLUMNS:
        with np.errstate(over="ignore"):
            columns[RATIO_COLUMNS[data.family]], lower, upper = np.exp([coef, lower, upper])
    p_adjusted = adjust_false_discovery(p)
    critical_chi_square = critical_sample_size(test_count, 1.0, q)
    columns |= {
        "ci_lower": lower,
        "ci_upper": upper,
        "coef_per_sd": coef * results.column_sd,
        "p": p,
        "p_adjusted": p_adjusted,
        "discovery": p_adjusted <= q,
        # N_c is proportional to 1 / effect^2. An effect of z standard errors is valid for a rare covariate too.
        "critical_size": data.patient_count * critical_chi_square / np.maximum(z**2, 1e-300),
        "beyond_chance": z**2 > critical_chi_square,
        "df": np.nan_to_num(results.df).astype(int),
        "rows": results.row_count.astype(int),
    }
    table = NotedFrame(columns | output.columns, index=pd.Index(output.names, name="term"))
    if data.variants is not None:
        table["chromosome"] = data.variants["chromosome"].array
        table["position"] = data.variants["position"].astype("Int64").array
    threshold = float(np.sqrt(critical_chi_square / data.information) * data.outcome_sd)
    inflation, plain_inflation = map(compute_inflation_factor, (output.inflation_p, output.plain_p))
    table.attrs = {
        "notes": [
            *_describe_discoveries(table, test_count, q, threshold),
            _describe_inflation(output, inflation, plain_inflation, can_be_mixed),
            *output.notes,
            *_describe_terms(table, data.row_count, output.is_mixed or output.method == "score"),
        ],
        "family": data.family,
        "method": output.method,
        "threshold": threshold,
        "mixed_model": output.is_mixed,
        "inflation_factor": inflation,
        "unadjusted_inflation_factor": plain_inflation,
    }
    return table


def _compute_limits(coef: Vector, se: Vector, z: Vector | None, df: Vector, level: float) -> tuple[Vector, Vector]:
    """Return Student's confidence limits or, given each test's `z`, limits skewed to agree with it."""
    coef = np.where(np.isfinite(coef), coef, np.nan)
    skew = np.zeros(len(coef))
    if z is not None:
        df = np.full(len(coef), np.inf)
        mask = (np.abs(coef) > 1e-3 * se) & (z < MAX_Z)
        skew[mask] = solve_skew(-coef[mask], (z[mask] * se[mask] / coef[mask]) ** 2)
    return Estimates(coef, diags_array(se**2), 0.0, skew, df, np.zeros(len(coef), dtype=bool)).compute_limits(level)


def _describe_discoveries(table: pd.DataFrame, test_count: int, q: float, threshold: float) -> Iterator[str]:
    yield (
        f"Of {format_count(test_count, 'covariate')}, each tested by itself, {table['discovery'].sum():,} can be called"
        f" discoveries at a false discovery rate of {100 * q:g}%."
    )
    yield (
        f"Beyond chance: {table['beyond_chance'].sum():,}. In a study of this size, the chance is {100 * q:g}% that "
        f"noise alone gives one of so many covariates an effect of {threshold:.3g} per standard deviation."
    )
    if test_count > 1 and table["discovery"].any():
        yield "The largest estimated effects are likely to be smaller in a new study."


def _describe_inflation(output: MethodResults, factor: float, unadjusted_factor: float, can_be_mixed: bool) -> str:
    test_count = np.count_nonzero(~np.isnan(output.inflation_p))
    if not test_count:
        return "There is no inflation factor, since too few covariates are common enough to measure it."
    note = f"The inflation factor, the median test statistic over its null value, is {factor:.2f}"
    if output.is_mixed:
        note += f" with the mixed model and {unadjusted_factor:.2f} without."
        causes = (
            " True effects and the covariates linked to them keep it above 1. So do differences between populations "
            "if there are too few markers to measure them; adjust for the leading principal components to check."
        )
        return note + causes * is_inflated(output.inflation_p)
    if test_count < MIN_INFLATION_TESTS:
        return f"{note}; with so few tests it is no evidence of confounding."
    if not is_inflated(output.inflation_p):
        return f"{note}."
    remedy = "set mixed_model=True (--mixed-model)" if can_be_mixed else STRUCTURE_REMEDY
    return (
        f"{note}. Either many covariates have effects, or related samples, population structure or batches are causing "
        f"false discoveries; to allow for those, {remedy}."
    )


def _describe_terms(table: pd.DataFrame, row_count: int, is_imputed: bool) -> list[str]:
    """Return notes on the terms that have missing values, no test or no finite coefficient."""
    min_rows = table["rows"][table["p"].notna()].min()
    missing_reason = f"Tested without the rows where they are missing, on {min_rows:,} at the least"
    if is_imputed:
        missing_reason = (
            f"Tested with their mean where they are missing, and observed in {min_rows:,} rows at the least"
        )
    is_joint = table["coef"].isna() & table["p"].notna() & table.get("refitted", True)
    masks = {
        missing_reason: (table["rows"] < row_count) & table["p"].notna(),
        "Not tested, for being constant or collinear with the adjusters": table["p"].isna(),
        "Tested over all their levels at once, so with no one coefficient": is_joint,
        "With no finite estimate, though the p-value holds": np.isinf(table["coef"]),
    }
    return [f"{reason}: {format_list(table.index[mask])}." for reason, mask in masks.items() if mask.any()]
