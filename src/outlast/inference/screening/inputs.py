"""Validate the arguments of `screen`, and convert them to arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from outlast.data.encoding import Frame
from outlast.data.outcome import Outcome, as_outcome
from outlast.data.risk_sets import RiskSets
from outlast.data.target import build_binary_target, build_numeric_target
from outlast.errors import InputError, check_option, format_count, format_list
from outlast.inference.screening.fits import FAMILIES, OutcomeArrays
from outlast.inference.screening.terms import TermReader
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns, missing_codes
from outlast.io.tables.genotypes import GenotypeTable
from outlast.io.tables.parquet import ParquetTable
from outlast.numerics.arrays import Index, Matrix, Vector


@dataclass(frozen=True)
class ScreeningData:
    """The validated input.

    Attributes:
        outcome: A numeric outcome is standardised, and `outcome_sd` is its standard deviation, otherwise 1.
        screened: The indices of the table's columns that are screened, each of which is one term.
        adjusters: Standardised, with a column of ones except for Cox.
        risk_sets: None except for Cox.
        variants: For a PLINK table, each term's `chromosome` and `position`, which are missing if it is no variant.
    """

    family: str
    outcome: OutcomeArrays
    outcome_sd: float
    patient_count: int
    screened: Index
    adjusters: Matrix
    notes: list[str]
    risk_sets: RiskSets | None
    variants: pd.DataFrame | None

    @property
    def row_count(self) -> int:
        return len(self.adjusters)

    @property
    def strata(self) -> Index:
        return np.zeros(self.row_count, np.intp) if self.risk_sets is None else self.risk_sets.strata

    @property
    def information(self) -> float:
        """The inverse variance of a coefficient per standard deviation, if it is zero."""
        y = self.outcome.y
        return float(y.sum() if self.family == "cox" else len(y) * y.var())

    @property
    def event_count(self) -> float:
        """The number of events, of rows in the rarer class, or of rows."""
        y = self.outcome.y
        return float({"cox": y.sum(), "logistic": min(y.sum(), len(y) - y.sum()), "linear": len(y)}[self.family])


def open_table(X: TableLike) -> Frame:
    """Return `X` as a frame. A large Parquet table stays on disk."""
    if isinstance(X, ParquetTable) and X.stays_on_disk:
        return Frame(GenotypeTable.from_parquet(X))
    return Frame(X)


def read_inputs(
    frame: Frame,
    y: ArrayLike,
    family: str,
    adjust: Sequence[str] | str | None,
    strata: ArrayLike | None,
    event_value: object,
    categorical: Sequence[str] | None,
    reference: Mapping[str, object] | None,
) -> tuple[ScreeningData, TermReader]:
    check_option("family", family, ("auto", *FAMILIES))
    frame.require_same_samples(y=y, strata=strata)
    is_survival = isinstance(y, Outcome) or bool(getattr(getattr(y, "dtype", None), "names", None))
    if family != "auto" and is_survival != (family == "cox"):
        raise InputError("family='cox' goes with outlast.Outcome(time, event), and the other families with one column.")
    if strata is not None and not is_survival:
        raise InputError("Only a survival outcome has strata; name that column in adjust instead.")
    if event_value is not None and (is_survival or family == "linear"):
        raise InputError("Here event_value is for a yes/no outcome; for survival, pass it to outlast.Outcome.")
    if is_survival:
        y = as_outcome(y, frame.row_count)
    reader = TermReader(frame, y, categorical, reference)
    excluded = frame.get_role_indices(strata, "strata")
    strata = (reader.select_columns(excluded) if excluded else frame).resolve_column(strata, "strata")
    if name := columns.get_name(strata, ""):
        excluded += frame.find_joined_indices(name)
    covariates = np.delete(np.arange(len(frame.names)), excluded)
    if not (len(covariates) and frame.row_count):
        rows = format_count(frame.row_count, "row")
        raise InputError(f"There is nothing to screen: {rows} and {len(covariates)} covariates.")
    outcome_sd, patient_count, sets = 1.0, frame.row_count, None
    if is_survival:
        family, sets, notes = "cox", _build_risk_sets(y, strata), list(map(str, y.build_coding_notes()))
        outcome = OutcomeArrays(sets.event.astype(float), sets.first, sets.last, sets.is_stratum_start)
        patient_count = y.n_subjects
    else:
        family, response, notes = _read_response(y, frame.row_count, family, event_value)
        if family == "linear":
            outcome_sd = float(response.std())
            response = (response - response.mean()) / outcome_sd
        zeros = np.zeros(frame.row_count, np.intp)
        outcome = OutcomeArrays(response, zeros, zeros, np.ones(1, dtype=bool))

    lookup = columns.NameIndex([frame.names[index] for index in covariates.tolist()])
    adjust = [adjust] if isinstance(adjust, str) else [] if adjust is None else adjust
    adjusted = sorted({lookup.require(str(name), " to adjust for") for name in adjust})
    if len(adjusted) == len(covariates):
        raise InputError("Every covariate is in adjust, so there is nothing to screen.")
    adjusters = _build_adjusters(_read_adjusters(reader, covariates[adjusted].tolist(), notes), family != "cox")
    screened, variants = np.delete(covariates, adjusted), None
    if frame.variants is not None and len(frame.variants):
        names = [frame.names[index] for index in screened.tolist()]
        variants = frame.variants[["chromosome", "position"]].reindex(names)
    data = ScreeningData(family, outcome, outcome_sd, patient_count, screened, adjusters, notes, sets, variants)
    return data, reader


def _read_adjusters(reader: TermReader, indices: list[int], notes: list[str]) -> Matrix:
    """Return the encoded columns at `indices`, and append to `notes`."""
    if not indices:
        return np.empty((reader.frame.row_count, 0))
    terms, names = reader.read_terms(indices), [reader.frame.names[index] for index in indices]
    for name, span in zip(names, terms.spans, strict=True):
        remedy = "a covariate that is adjusted for must be complete, so fill it in or remove the row"
        columns.reject_rows(np.isnan(terms.X[:, slice(*span)]).any(axis=1), name, "is missing", remedy)
    notes += [*terms.notes, f"Adjusted for {format_list(names)}."]
    return terms.X


def _build_risk_sets(y: Outcome, strata: ArrayLike | None) -> RiskSets:
    y.require_events()
    if y.is_recurrent:
        raise InputError(
            "A subject has more than one event, and screening assumes independent events; keep each subject's rows "
            "up to their first event."
        )
    codes = None if strata is None else columns.read_group_codes(strata, "strata", len(y))
    return RiskSets(y, codes)


def _read_response(y: ArrayLike, row_count: int, family: str, event_value: object) -> tuple[str, Vector, list[str]]:
    """Return the family that suits the column `y`, its values or 0/1 codes, and notes on the coding."""
    name = columns.get_name(y, "y")
    codes, levels = columns.encode_groups(y, name, row_count)
    if len(levels) == 1:
        raise InputError(f"{name!r} is {levels[0]!r} in every row, so it cannot be modelled; check the column.")
    if event_value is None and (family == "linear" or (family == "auto" and len(levels) > 2)):
        remedy = "correct it or, for a yes/no outcome, say which value means yes with event_value (--event-value)"
        columns.read_numbers(y, name, row_count, remedy)
        return "linear", build_numeric_target(y).read_values(y, row_count), []
    if event_value is None and len(levels) > 2:
        raise InputError(f"{name!r} has {len(levels):,} values; say which mean yes with event_value (--event-value).")
    if event_value is None:
        event_value = build_binary_target(y, row_count, None).labels[1]
    event_labels = [columns.format_label(value) for value in np.atleast_1d(np.array(event_value, dtype=object))]
    event_codes = [columns.NameIndex(levels).find(label) for label in event_labels]
    if None in event_codes or not 0 < len(set(event_codes)) < len(levels):
        raise InputError(
            f"event_value must be among the values of {name!r}, and not all of them: {format_list(levels)}."
        )
    is_event = np.isin(np.arange(len(levels)), np.array(event_codes))
    missing_codes.reject_unknown_status(y, codes, levels, is_event)
    note = f"The odds are those of {name!r} being {format_list(event_labels)}."
    return "logistic", is_event[codes].astype(float), [note]


def _build_adjusters(adjusters: Matrix, has_intercept: bool) -> Matrix:
    """Return the columns of `adjusters` that vary, standardised, after any intercept."""
    varying = adjusters[:, np.ptp(adjusters, axis=0) > 0]
    standardised = (varying - varying.mean(axis=0)) / varying.std(axis=0)
    return np.column_stack([np.ones((len(varying), int(has_intercept))), standardised])
