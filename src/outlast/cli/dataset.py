"""Read a table file, and split it into the arguments of `fit`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from outlast.cli.joined_files import join_files
from outlast.cli.options import CovariateOptions, FileOptions, FollowUpOptions, JoinOptions, RoleOptions, drop_unset
from outlast.cli.states import StateOptions
from outlast.data.encoding import Frame
from outlast.data.outcome import Outcome
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing.columns import JOIN_SEPARATOR, NameIndex, are_boolean_labels, format_label
from outlast.io.parsing.dates import AmbiguousDateError
from outlast.io.parsing.missing_codes import ATTRS_KEY, exempt_identifiers
from outlast.io.tables.parquet import PARQUET_SUFFIXES, scan_parquet
from outlast.io.tables.reading import load_table

_IDENTIFIER_PATTERN = re.compile(r"(^|[ _.])(p?id|sno|mrn|index)$", re.IGNORECASE)
_FIT_KEYWORDS = frozendict(strata="strata", cluster="cluster", weights="sample_weight", offset="offset")
_TIME_OPTIONS = ("time", "entry", "lower", "upper")
# The required options of each form of outcome, and its optional ones.
_OUTCOME_FORMS = frozendict[tuple[str, ...], tuple[str, ...]](
    {
        ("outcome",): (),
        ("lower", "upper"): ("entry",),
        ("start", "end", "event"): ("entry", "subject"),
        ("time", "event"): ("entry", "subject"),
    }
)


@dataclass(frozen=True)
class TableDataset:
    """A table, split for `fit`.

    `roles` maps keywords of `fit` to columns, which stay in `X` so that a formula can use them. `notes` belong with
    the result, and `reader_notes`, on how the file was parsed, go to standard error. `blocks` maps the name of each
    joined file to its columns in `X`.
    """

    X: TableLike
    y: Outcome | pd.Series
    roles: dict[str, str]
    notes: list[str]
    reader_notes: list[str]
    dropped_columns: list[str]
    blocks: dict[str, list[str]]

    @property
    def role_columns(self) -> dict[str, pd.Series]:
        return {role: Frame(self.X).resolve_column(name, role) for role, name in self.roles.items()}

    @property
    def role_sources(self) -> set[str]:
        """The columns of `X` that have a role."""
        return {*self.roles.values(), *self.roles.get("strata", "").split(JOIN_SEPARATOR)}


class CauseCoding(NamedTuple):
    """How the event column codes competing causes. None selects the default of `Outcome.competing`."""

    censored_values: Sequence[str] | None = None
    causes: Sequence[str] | None = None


def read_dataset(
    path: Path,
    file: FileOptions,
    follow_up: FollowUpOptions,
    roles: RoleOptions,
    covariates: CovariateOptions,
    joins: JoinOptions,
    *,
    outcome_columns: Mapping[str, str | None] = frozendict(),
    text_columns: Iterable[str] = (),
    cause_coding: CauseCoding | None = None,
    states: StateOptions | None = None,
    fitted_day_first: bool | None = None,
    allow_on_disk: bool = False,
) -> TableDataset:
    """Read the table at `path`.

    Parameters
    ----------
    outcome_columns
        The values of --outcome, --lower and --upper, by option name.
    text_columns
        Columns to read as text, in addition to `covariates.categorical`.
    states
        Read a multi-state outcome, whose censored values are those of `cause_coding`.
    fitted_day_first
        The date order of a saved model, which applies if the table's dates are ambiguous.
    allow_on_disk
        Leave a large Parquet table on disk.
    """
    requested = {name: getattr(follow_up, name) for name in ("time", "start", "end", "event", "entry", "subject")}
    requested = drop_unset(requested | dict(outcome_columns) | vars(roles) | {"strata": None})
    strata_texts = [part for value in roles.strata or () for part in dict.fromkeys([value, *value.split(",")])]
    form = _select_outcome_form(requested)
    if states is not None:
        requested |= _select_state_columns(requested, states)
    if "start" not in form and (follow_up.time_unit or follow_up.day_first is not None):
        raise InputError("--time-unit, --day-first and --month-first go with the dates in --start and --end.")
    text = [*(covariates.categorical or ()), *text_columns, *strata_texts]
    text += _select_values(requested, "subject", "cluster")
    identifiers = [joins.id] if joins.id else []
    text += identifiers
    numeric = [*(covariates.codes or ()), *_select_values(requested, *_TIME_OPTIONS, "weights", "offset")]
    missing_values = exempt_identifiers(
        file.missing_value, [*identifiers, *_select_values(requested, "subject", "cluster")]
    )
    table = _scan_parquet_table(path, allow_on_disk and not joins.has_files, text, file.decimal, missing_values)
    if table is None:
        expected = _select_values(requested, *form)
        table = load_table(
            path,
            missing_values,
            expected,
            text,
            numeric,
            sheet=file.sheet,
            decimal=file.decimal,
            encoding=file.encoding,
            is_joined=joins.has_files,
        )
    notes: list[str] = []
    if joins.has_files:
        role_texts = [*requested.values(), *strata_texts]
        table = join_files(table, path.name, joins, file, notes, text, role_texts, "subject" in requested)
    metadata = table.attrs
    table.attrs = {ATTRS_KEY: metadata[ATTRS_KEY]} if ATTRS_KEY in metadata else {}
    index = NameIndex(list(table.columns))
    names = {option: index.names[index.require(name, f" for --{option}")] for option, name in requested.items()}
    if len(form) > 1 and names[form[0]] == names[form[1]]:
        raise InputError(f"--{form[0]} and --{form[1]} both name {names[form[0]]!r}; they must be two columns.")

    columns = {option: table[name] for option, name in names.items() if option not in _FIT_KEYWORDS}
    if (codes := metadata["codes"].get(names.get("event"))) is not None:
        values = [value for values in (follow_up.event_value, *(cause_coding or ())) for value in values or ()]
        values = values or ([] if states is None else ["censored"])
        columns["event"] = resolve_event_labels(columns["event"], codes, values, notes)
    if states is None:
        y = _build_outcome(columns, follow_up, cause_coding, fitted_day_first, notes)
    else:
        y = _build_state_outcome(columns, follow_up, cause_coding or CauseCoding(), states, notes)

    role_names = {keyword: names[option] for option, keyword in _FIT_KEYWORDS.items() if option in names}
    strata = [index.names[index.require(name, " for --strata")] for name in split_column_names(roles.strata, index)]
    if strata:
        role_names = {"strata": JOIN_SEPARATOR.join(dict.fromkeys(strata))} | role_names
    dropped = [index.names[index.require(name, " to drop")] for name in split_column_names(covariates.drop, index)]
    non_covariates = {*dropped, *names.values(), *strata}
    if not joins.has_files:
        non_covariates |= {index.names[index.require(name, " for --id")] for name in identifiers}
    if unnamed := [name for name in metadata.get("unnamed", ()) if name not in non_covariates]:
        notes.append(f"Left out for having no name in the header: {format_list(unnamed)}.")
    X = table.drop(columns=list({*non_covariates, *unnamed} - {*role_names.values(), *strata}))
    if labelled := [name for name in metadata["codes"] if name in X and name not in {*text, *non_covariates}]:
        metadata["notes"].append(
            f"Read as categories of their labels: {format_list(labelled)}. --codes reads the numbers."
        )
    blocks = {
        block: remaining
        for block, members in metadata.get("blocks", {}).items()
        if (remaining := [name for name in members if name not in non_covariates])
    }
    return TableDataset(X, y, role_names, notes, metadata["notes"], dropped, blocks)


def split_column_names(values: Iterable[str] | None, index: NameIndex) -> list[str]:
    """Split each option value at its commas, unless the whole value is the name of a column."""
    return [name for value in values or () for name in (value.split(",") if index.find(value) is None else [value])]


def describe_likely_identifiers(covariates: Iterable[str]) -> list[str]:
    names = filter(_IDENTIFIER_PATTERN.search, covariates)
    return [f"{name!r} was fitted as a covariate; if it is an identifier, add --drop {name}." for name in names]


def _select_values(mapping: Mapping[str, str], *keys: str) -> list[str]:
    return [mapping[key] for key in keys if key in mapping]


def _scan_parquet_table(
    path: Path, allow_on_disk: bool, text: Collection[str], decimal: str | None, missing_values: list[str] | None
) -> TableLike | None:
    """Return a directory of Parquet files, or a large table that stays on disk. Return None for any other input."""
    if not (path.is_dir() or (allow_on_disk and path.suffix.lower() in PARQUET_SUFFIXES)):
        return None
    table = scan_parquet(path, text=text, decimal=decimal, missing_values=missing_values)
    if allow_on_disk and table.is_large:
        return table
    return table.to_pandas() if path.is_dir() else None


def _select_outcome_form(options: Collection[str]) -> tuple[str, ...]:
    """Return the key of `_OUTCOME_FORMS` that `options` use."""
    form = next((form for form in _OUTCOME_FORMS if any(name in options for name in form[:2])), ("time", "event"))
    if absent := [name for name in form if name not in options]:
        raise InputError(f"Missing option '--{absent[0]}', which names a column of the table. See --help.")
    if unexpected := [name for name in options if name not in (*form, *_OUTCOME_FORMS[form], *_FIT_KEYWORDS)]:
        raise InputError(f"--{unexpected[0]} does not go with --{form[0]}; leave it out.")
    return form


def resolve_event_labels(event: pd.Series, codes: dict[str, float], values: list[str], notes: list[str]) -> pd.Series:
    """Keep a Stata or SPSS column's labels if `values` name one or they are boolean. Otherwise return its `codes`."""
    labels = NameIndex(list(codes))
    if any(labels.find(value) is not None for value in values) or (not values and are_boolean_labels(codes)):
        return event
    mapping = ", ".join(f"{format_label(code)} = {label}" for label, code in codes.items())
    notes.append(f"{event.name!r} was read as its numbers: {mapping}.")
    return event.astype(object).map(codes)


def _select_state_columns(requested: Mapping[str, str], states: StateOptions) -> dict[str, str]:
    """Check that the options name the columns of a multi-state outcome, and return any further one."""
    if absent := [name for name in ("subject", "entry", "event") if name not in requested]:
        raise InputError(
            f"Missing option '--{absent[0]}'. A multi-state row has a --subject, an interval from --entry to --time, "
            "and the state that it enters in --event. For one row per subject, with competing causes, add --competing."
        )
    return drop_unset({"from-state": states.from_state})


def _build_state_outcome(
    columns: dict[str, pd.Series], options: FollowUpOptions, coding: CauseCoding, states: StateOptions, notes: list[str]
) -> Outcome:
    if options.event_value:
        raise InputError("With states, --event holds the state entered; name censoring with --censored-value.")
    times = {option: column for option, column in columns.items() if option in ("time", "start", "end", "entry")}
    if "time" in times:
        _convert_durations(times, notes)
    else:
        no_events = pd.Series(False, columns["event"].index)
        dated = _build_outcome(times | {"event": no_events}, options, None, None, notes)
        times = {"time": pd.Series(dated.time, name=dated.source.time), "entry": pd.Series(dated.entry, name="entry")}
    return Outcome.from_transitions(
        columns["subject"],
        times["entry"],
        times["time"],
        columns["event"],
        censored_value=coding.censored_values or "censored",
        initial_state=columns.get("from-state", states.initial_state or "entry"),
        absorbing_states=states.absorbing_state,
    )


def _convert_durations(columns: dict[str, pd.Series], notes: list[str]) -> None:
    """Replace each column of times that has a duration type by its numbers of days."""
    for option in _TIME_OPTIONS:
        if option in columns and columns[option].dtype.kind == "m":
            columns[option] = columns[option] / pd.Timedelta(days=1)
            notes.append(f"The durations in {columns[option].name!r} are counted in days.")


def _build_outcome(
    columns: dict[str, pd.Series],
    options: FollowUpOptions,
    coding: CauseCoding | None,
    fitted_day_first: bool | None,
    notes: list[str],
) -> Outcome | pd.Series:
    if coding and ("event" not in columns or options.event_value):
        raise InputError(
            "Competing risks take --time, and --event for the causes; name censoring with --censored-value."
        )
    _convert_durations(columns, notes)
    if "outcome" in columns:
        return columns["outcome"]
    if "lower" in columns:
        return Outcome.interval(**columns)
    arguments: dict[str, ArrayLike] = dict(columns)
    if coding:
        arguments |= {"censored_value": coding.censored_values, "causes": coding.causes}
    else:
        arguments["event_value"] = options.event_value or None
    if "time" in columns:
        return (Outcome.competing if coding else Outcome)(arguments.pop("time"), arguments.pop("event"), **arguments)

    arguments |= {"competing": bool(coding), "unit": options.time_unit or "days"}
    try:
        y = Outcome.from_dates(**arguments, day_first=options.day_first)
    except AmbiguousDateError:
        if fitted_day_first is None:
            raise
        y = Outcome.from_dates(**arguments, day_first=fitted_day_first)
        notes.append(f"In dates the {'day' if fitted_day_first else 'month'} comes first, as specified at fitting.")
    notes.append(f"Time is in {y.source.time}, from {columns['start'].name!r} to {columns['end'].name!r}.")
    return y
