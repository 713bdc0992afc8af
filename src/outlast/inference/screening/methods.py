"""Choose a method of screening, and run it: a fit for each term, a mixed model, or a score scan."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from outlast.data.encoding import Frame
from outlast.errors import InputError, check_integer, check_option, format_count, format_list
from outlast.inference.estimates import adjust_false_discovery, compute_inflation_factor
from outlast.inference.screening.genotypes import MIN_VARIANTS, has_genotypes
from outlast.inference.screening.inputs import ScreeningData
from outlast.inference.screening.p_values import NullChecks
from outlast.inference.screening.results import TermResults, fit_and_test_terms
from outlast.inference.screening.terms import TermReader
from outlast.numerics.arrays import Mask, Vector
from outlast.numerics.memory import require_memory
lazy from outlast.inference.screening.mixed_model import run_mixed_model_tests
lazy from outlast.inference.screening.scan import MIN_CARRIER_EVENTS, ScoreScan

METHODS = ("auto", "likelihood-ratio", "score")
MIN_SCAN_TERMS = 100
MIN_SCAN_CELLS = 20_000_000  # above MAX_MIXED_MODEL_ROWS; a fit for each term would take several seconds
MAX_IN_MEMORY_CELLS = 500_000_000  # at 8 bytes each; a larger table is scanned even if it has few rows
MIN_REFITS, MAX_REFITS = 20, 1000  # under refit="auto"
MAX_MIXED_MODEL_ROWS = 10_000  # its memory grows with their square, and its time with their cube
MAX_MIXED_MODEL_CELLS = 100_000_000  # of a table with more rows, whose square matrices are then columns by columns
MIN_INFLATION_TESTS = 30
MIN_CLEAR_INFLATION = 1.1
INFLATION_ERROR = 2.33  # the factor's standard error with independent null tests, times the root of their number
STRUCTURE_REMEDY = "keep one sample of each family and adjust for the leading principal components"


class MethodResults(NamedTuple):
    """What a method of screening contributes to the table.

    Attributes:
        inflation_p: The p-values from which the inflation factor is computed. `plain_p` are those of no mixed model.
        columns: Further columns of the table.
    """

    method: str
    names: list[str]
    results: TermResults
    inflation_p: Vector
    plain_p: Vector
    is_mixed: bool
    columns: dict[str, Vector]
    notes: list[str]


def check_method(method: str, refit: object, mixed_model: object, frame: Frame) -> None:
    check_option("method", method, METHODS)
    if not (isinstance(refit, str) and refit == "auto"):
        check_integer("refit", refit, 0, 1_000_000_000)
    if not isinstance(mixed_model, bool | np.bool_):
        if not (isinstance(mixed_model, str) and mixed_model == "auto"):
            raise InputError(f"mixed_model must be True, False or 'auto', not {mixed_model!r}.")
    elif mixed_model and method == "score":
        raise InputError(
            "method='score' has no mixed model; leave out method (--method) or mixed_model (--mixed-model)."
        )
    elif mixed_model and not allows_mixed_model(frame):
        raise InputError(
            f"The mixed model takes {_describe_size_limit()}, and there are {frame.row_count:,} rows of "
            f"{len(frame.names):,} columns; set mixed_model=False (--no-mixed-model), and {STRUCTURE_REMEDY}."
        )


def allows_mixed_model(frame: Frame) -> bool:
    return frame.row_count <= MAX_MIXED_MODEL_ROWS or frame.row_count * len(frame.names) <= MAX_MIXED_MODEL_CELLS


def is_inflated(p: Vector) -> bool:
    """Return whether the median test statistic is clearly above its null value."""
    test_count = int(np.count_nonzero(~np.isnan(p)))
    if test_count < MIN_INFLATION_TESTS:
        return False
    return compute_inflation_factor(p) > max(MIN_CLEAR_INFLATION, 1 + 3 * INFLATION_ERROR / test_count**0.5)


def run_method(
    data: ScreeningData,
    reader: TermReader,
    checks: NullChecks,
    method: str,
    refit: int | str,
    mixed_model: bool | str,
    q: float,
) -> MethodResults:
    """Resolve "auto". A large table of genotypes gets the mixed model only if its plain tests are inflated."""
    if mixed_model != "auto" and mixed_model:
        return _run_full_fits(data, reader, checks, is_mixed=True)
    min_cells = MIN_SCAN_CELLS if data.row_count > MAX_MIXED_MODEL_ROWS else MAX_IN_MEMORY_CELLS
    is_large = len(data.screened) >= MIN_SCAN_TERMS and data.row_count * len(data.screened) >= min_cells
    is_scan = method == "score" or (method == "auto" and is_large)
    may_be_related = mixed_model == "auto" and has_genotypes(data, reader)
    if may_be_related and not is_scan and data.row_count <= MAX_MIXED_MODEL_ROWS:
        return _run_full_fits(data, reader, checks, is_mixed=True)
    if is_scan:
        output = _run_score_scan(data, reader, checks, refit, q)
    else:
        output = _run_full_fits(data, reader, checks, is_mixed=False)
    if not may_be_related:
        if mixed_model == "auto" and data.variants is not None:
            note = f"No mixed model was used, since fewer than {MIN_VARIANTS} variants cannot measure relatedness."
            output.notes.insert(0, note)
        return output
    if not allows_mixed_model(reader.frame):
        reason = f"it takes {_describe_size_limit()}"
    elif method == "score":
        reason = "a score scan has none; mixed_model=True (--mixed-model) fits one, with the table in memory"
    elif is_inflated(output.plain_p):
        return _run_full_fits(data, reader, checks, is_mixed=True)
    else:
        reason = "the table is large and no inflation could be shown; mixed_model=True (--mixed-model) fits one"
    note = f"No mixed model was used for these genotypes, since {reason}."
    output.notes.insert(0, f"{note} The tests assume unrelated samples from one population.")
    return output


def _run_full_fits(data: ScreeningData, reader: TermReader, checks: NullChecks, is_mixed: bool) -> MethodResults:
    if is_mixed:  # it holds the terms and their standardised copy
        remedy = f"use fewer variants, or {STRUCTURE_REMEDY} with mixed_model=False (--no-mixed-model)"
        task = f"A mixed model of {data.row_count:,} rows by {len(data.screened):,} columns"
        require_memory(16 * data.row_count * len(data.screened), task, remedy)
    terms = reader.read_terms(data.screened.tolist())
    notes = [*data.notes, *terms.notes]
    results, fits = fit_and_test_terms(data, terms, checks)
    _require_tests(results.p, terms.names)
    if not is_mixed:
        notes += checks.notes
        return MethodResults("likelihood-ratio", terms.names, results, results.p, results.p, False, {}, notes)
    coef, se, p, mixed_notes = run_mixed_model_tests(data, terms, fits, results.p)
    mixed = results._replace(coef=np.where(terms.widths == 1, coef, np.nan), se=se, p=p, interval_p=p)
    return MethodResults("likelihood-ratio", terms.names, mixed, p, results.p, True, {}, notes + mixed_notes)


def _run_score_scan(
    data: ScreeningData, reader: TermReader, checks: NullChecks, refit: int | str, q: float
) -> MethodResults:
    scan = ScoreScan(data, reader, checks)
    scan.run()
    results, details = scan.results, scan.details
    _require_tests(results.p, scan.names)
    if refit == "auto":
        refit = int(np.clip(np.count_nonzero(adjust_false_discovery(results.p) <= q), MIN_REFITS, MAX_REFITS))
    scan.refit_top_terms(int(refit))
    columns = {
        "refitted": details.is_refitted == 1,
        "score": details.score * data.outcome_sd,
        "score_variance": details.score_variance * data.outcome_sd**2,
    }
    if data.variants is not None:
        columns["allele_frequency"] = np.where(data.variants["chromosome"].notna(), details.mean / 2, np.nan)
    # The median statistic of a rare variant depends on its frequency, and says nothing about confounding.
    is_common = details.carrier_events >= MIN_CARRIER_EVENTS
    inflation_p = results.p[is_common] if np.count_nonzero(is_common) >= MIN_INFLATION_TESTS else np.zeros(0)
    notes = list(_describe_scan(data.family, results, columns["refitted"]))
    notes += [*data.notes, *scan.notes, *checks.notes]
    return MethodResults("score", scan.names, results, inflation_p, inflation_p, False, columns, notes)


def _require_tests(p: Vector, names: list[str]) -> None:
    if np.isnan(p).all():
        raise InputError(f"Nothing can be screened: {format_list(names)} never differ among the rows that count.")


def _describe_size_limit() -> str:
    return f"at most {MAX_MIXED_MODEL_ROWS:,} rows, or else at most {MAX_MIXED_MODEL_CELLS:,} values"


def _describe_scan(family: str, results: TermResults, is_refitted: Mask) -> Iterator[str]:
    refits = format_count(is_refitted.sum(), "covariate")
    if family == "linear":
        yield f"A score scan. Refitted without the rows where they are missing, as `refitted` marks: {refits}."
        return
    yield (
        f"The p-values are from score tests, with a saddlepoint approximation in the tail. Refitted in full, as "
        f"`refitted` marks: {refits}. The other estimates are approximated from the score; refit= (--refit) fits more."
    )
    if withheld_count := np.count_nonzero(np.isnan(results.coef) & ~np.isnan(results.p) & ~is_refitted):
        yield (
            f"With a p-value but no estimate: {format_count(withheld_count, 'covariate')} that would need a refit, for "
            f"having under {MIN_CARRIER_EVENTS} expected events among carriers or a large effect."
        )
