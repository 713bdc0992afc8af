"""The table with one row per subject that accompanies long tables of events."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from outlast.ehr.engines import Engine
from outlast.ehr.readers.tables import Field, Role, Table
from outlast.ehr.records import Records, select_people, select_spans
from outlast.ehr.sql import build_union
from outlast.errors import InputError, format_list
from outlast.io.parsing.columns import normalize_name
from outlast.io.parsing.dates import SECONDS_PER_YEAR

OUTCOME_OPTIONS = ("followed_until", "death", "died")
_DEFAULT_NAMES = frozendict(
    birth=("birth", "birth_date", "date_of_birth", "dob"), age=("age",), sex=("sex", "gender", "male")
)
_ROLES: frozendict[str, Role] = frozendict(age="number", sex="text", died="text")  # other columns are times
# The labels that map to 1, to 0, and to null.
_BOOLEAN_LABELS = (("1", "1.0", "true", "yes", "y", "dead", "died"), ("0", "0.0", "false", "no", "n", "alive"))
_SEX_LABELS = (("m", "male", "man"), ("f", "female", "woman", "w"), ("u", "unknown", "o", "other", "x"))


def build_subject_schema(
    column_names: Mapping[str, str | None], covariates: Sequence[str], require_outcomes: bool = True
) -> dict[str, Field]:
    """`column_names` maps each option of `read_events` that names a column of this table to its value."""
    schema = {}
    for option, name in column_names.items():
        names = (name,) if isinstance(name, str) else name or _DEFAULT_NAMES.get(option, ())
        is_required = bool(name) and (require_outcomes or option not in OUTCOME_OPTIONS)
        schema[f"subject_{option}"] = Field(_ROLES.get(option, "time"), names, is_required, strict=True, option=option)
    for index, name in enumerate(covariates):
        schema |= {f"covariate{index}": Field("text", (name,)), f"number{index}": Field("number", (name,))}
    return schema


def attach_subject_table(records: Records, table: Table, view: str, covariate_count: int) -> None:
    """Set `people`, `spans` and `facts` of `records` from `view`, the typed view of `table`."""
    engine = records.engine
    has_dates = records.unit is None
    if table.has_column("subject_died") and not table.has_column("subject_followed_until"):
        if table.columns["subject_died"].field.required:
            raise InputError("died says how follow-up ended, so name the column with its end too (--followed-until).")
        records.notes.append(f"{table.describe_column('subject_died')} is not used, without the end of follow-up.")
    view = engine.create_table(f"SELECT DISTINCT * FROM {view} WHERE subject_id IS NOT NULL")
    query = f"SELECT subject_id FROM {view} GROUP BY 1 HAVING count(*) > 1 ORDER BY 1 LIMIT 1"
    if repeated_ids := engine.fetch_column(query):
        raise InputError(f"{table.name!r} has different rows for subject {repeated_ids[0]}; keep one for each subject.")
    has_reference_date = table.has_column("subject_followed_from") or table.has_column("subject_birth")
    if table.has_column("subject_age") and has_dates and not has_reference_date:
        raise InputError(f"An age in {table.name!r} needs its date (--followed-from), or a birth date (--birth).")
    sex_labels = _BOOLEAN_LABELS if normalize_name(table.columns["subject_sex"].name) == "male" else _SEX_LABELS
    male = _encode_labels(engine, table, view, "subject_sex", sex_labels)
    died = _encode_labels(engine, table, view, "subject_died", _BOOLEAN_LABELS)
    start = "subject_followed_from" if has_dates else "coalesce(subject_followed_from, 0)"
    birth = f"coalesce(subject_birth, round({start} - subject_age * {SECONDS_PER_YEAR}))"
    death = f"coalesce(subject_death, CASE WHEN {died} = 1 THEN subject_followed_until END)"
    records.people = engine.create_view(select_people(view, birth=birth, male=male, death=death))
    is_open = "subject_followed_until_unparsed" if has_dates else "false"  # a date such as 9999-12-31
    records.spans = engine.create_view(select_spans(view, start, "subject_followed_until", is_open))
    # The requested names, unlike the headers, are the same for every file that a model reads.
    if names := [table.columns[f"covariate{index}"].field.names[0] for index in range(covariate_count)]:
        records.facts = _create_static_facts(engine, view, names)
    if table.unused_names:
        records.notes.append(f"Not used from {table.name!r}: {format_list(table.unused_names, max_items=20)}.")


def _encode_labels(engine: Engine, table: Table, view: str, alias: str, labels: Sequence[Sequence[str]]) -> str:
    """Return SQL that maps `labels[0]` to 1 and `labels[1]` to 0. Raise for a value outside all of `labels`."""
    values = engine.fetch_column(f"SELECT DISTINCT lower({alias}) FROM {view} WHERE {alias} IS NOT NULL LIMIT 50")
    if unknown := sorted(set(values).difference(*labels)):
        raise InputError(
            f"{table.describe_column(alias)} has the values {format_list(unknown)}; write them as {labels[0][0]!r} and "
            f"{labels[1][0]!r}."
        )
    return f"CASE WHEN lower({alias}) IN {labels[0]} THEN 1 WHEN lower({alias}) IN {labels[1]} THEN 0 END"


def _create_static_facts(engine: Engine, view: str, names: list[str]) -> str:
    """A number becomes a value of the code NAME, and any other cell becomes the code NAME//CELL."""
    lookup = engine.create_lookup({"position": range(len(names)), "name": names}, position=pa.int32(), name=pa.string())
    cells = build_union([
        f"SELECT subject_id, {j} AS position, covariate{j} AS cell, CAST(number{j} AS FLOAT) AS value FROM {view} "
        f"WHERE number{j} IS NOT NULL OR number{j}_unparsed"
        for j in range(len(names))
    ])  # fmt: skip
    code = "CASE WHEN value IS NULL THEN name || '//' || cell ELSE name END"
    query = f"SELECT subject_id, {code} AS code, value FROM ({cells}) JOIN {lookup} USING (position)"
    return engine.create_table(query)
