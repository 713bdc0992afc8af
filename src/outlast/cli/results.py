"""Print a fitted model or its scores, as text or JSON."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

lazy import numpy as np
lazy import pandas as pd

from outlast.cli.estimators import Model
from outlast.cli.outputs import write_summary
from outlast.cli.printing import print_json, print_notes, print_table
lazy from outlast.io import formatting
lazy from outlast.models.regression.estimator import Regression
lazy from outlast.report.tables import TextTable, tabulate_effects, tabulate_parameters
lazy from outlast.report.term_tables import (
    MAX_TESTED_COLUMNS,
    replace_basis_rows,
    select_term_tests,
    tabulate_term_tests,
)
lazy from outlast.trials.analysis import TrialResults

# A penalised fit's table is cut to _TRUNCATED_ROWS if it is longer, or with p-values if it exceeds _MAX_TESTED_ROWS.
_TRUNCATED_ROWS = 20
_MAX_TESTED_ROWS = 200


def print_estimates(model: Regression) -> list[str]:
    """Print a regression's tables, and return notes on them."""
    notes = []
    for part in model.model_.parts:
        table = model.summary(part=part.label or None)
        if table.empty:
            continue
        has_p_values = table["p"].notna().any()
        if part.alpha is not None and len(table) > (_MAX_TESTED_ROWS if has_p_values else _TRUNCATED_ROWS):
            table = table.loc[model.rank_coefficients(_TRUNCATED_ROWS, part.label or None)]
            selection = "clearest effects" if has_p_values else "largest effects per standard deviation"
            notes.append(f"Shown: the {len(table)} {selection}. --summary gives them all.")
        print(f"\n{formatting.capitalize_first(part.label)}" if part.label else "")
        table = replace_basis_rows(model, table, part.label or None)
        print_table(*tabulate_effects(table, part.overfitting.method != "none"))
        if (tests := select_term_tests(model, part.label or None)) is not None:
            print()
            print_table(*tabulate_term_tests(tests))
            notes.append(tests.attrs["notes"][0])
    for parameters in tabulate_parameters(model.parameter_summary()):
        print()
        print_table(*parameters)
    return list(dict.fromkeys(notes))


def serialize_model(name: str, model: Model, notes: list[str]) -> dict[str, object]:
    record = {
        "model": name,
        "rows": model.n_rows_,
        "events": getattr(model, "n_events_", None),
        "summary": serialize_table(model.summary()),
    }
    if isinstance(model, Regression):
        record["parameters"] = serialize_table(model.parameter_summary())
        record["overfitting"] = asdict(model.overfitting_)
        record["shrinkage"] = np.asarray(model.shrinkage_).tolist()
        record["log_likelihood"] = model.log_likelihood_
        record["aic"] = model.aic_
        if len(model.model_.columns.names) <= MAX_TESTED_COLUMNS:
            record["term_tests"] = serialize_table(model.test_terms())
    return record | {"notes": notes}


def serialize_trial(trial: TrialResults | None) -> dict[str, object]:
    if trial is None:
        return {}
    tests = trial.arms.attrs["tests"]
    record = {
        "reference": trial.fit.arms.labels[0],
        "baseline": [] if trial.baseline is None else serialize_table(trial.baseline),
        "arms": serialize_table(trial.arms),
        "tests": {name: dict(zip(("statistic", "df", "p"), test, strict=True)) for name, test in tests.items()},
        "effects": trial.effects.to_dict("records"),
        "subgroups": [
            row | {"part": part} for part, table in trial.subgroups.items() for row in serialize_table(table)
        ],
        "notes": [*trial.notes, *(note for table in trial.tables.values() for note in table.attrs["notes"])],
    }
    return {"trial": record}


def serialize_table(table: pd.DataFrame) -> list[dict[str, object]]:
    """Return one dictionary per row, including the index."""
    return table.reset_index().to_dict("records")


def print_scores(
    scores: pd.DataFrame,
    tables: Sequence[TextTable],
    notes: Iterable[str],
    summary_path: Path | None,
    as_json: bool,
    details: Mapping[str, pd.DataFrame | None] = frozendict(),
) -> None:
    """Print `scores` and any `details` as JSON, or their formatted `tables`, and write them to `summary_path`."""
    notes = [*scores.attrs["notes"], *notes]
    write_summary(scores, summary_path)
    if as_json:
        frames = {"summary": scores} | {name: table for name, table in details.items() if table is not None}
        print_json({name: serialize_table(table) for name, table in frames.items()} | {"notes": notes})
        return
    for index, table in enumerate(tables):
        if index:
            print()
        print_table(*table)
    print_notes(notes)
