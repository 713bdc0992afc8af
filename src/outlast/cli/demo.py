"""outlast demo"""

from pathlib import Path
from typing import Annotated

import typer
lazy import pandas as pd

import outlast as ol
from outlast.cli import options
from outlast.cli.outputs import check_outputs
from outlast.cli.printing import print_json, print_notes, print_table
from outlast.cli.results import serialize_table
lazy from outlast.io.formatting import format_fixed, format_p_value
lazy from outlast.io.tables import write_table

_TRAINING_ROWS = 400
_TEST_ROWS = 5000
_COVARIATE_COUNT = 100


def demo(
    out: Annotated[Path, typer.Option(metavar="TABLE", help="Where to write the study.")] = Path("outlast-demo.csv"),
    report: Annotated[Path | None, options.option("PAGE.html", "Where to write the report.")] = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Show the maximum-likelihood and corrected fits beside a known truth."""
    report = report or out.with_suffix(".html")
    check_outputs([], out, report)
    study = ol.simulate.cox_study(_TRAINING_ROWS + _TEST_ROWS, _COVARIATE_COUNT, random_state=seed)
    X = pd.DataFrame(study.X.round(4), columns=[f"x{j + 1}" for j in range(_COVARIATE_COUNT)])
    y = ol.Outcome(pd.Series((12 * study.y.time).round(4), name="months"), study.y.event)
    train = slice(_TRAINING_ROWS)
    test = slice(_TRAINING_ROWS, None)
    write_table(pd.concat([pd.DataFrame({"months": y.time, "died": y.event.astype(int)}), X], axis=1)[train], out)

    model = ol.Cox().fit(X[train], y[train])
    ol.write_report(model, X[train], y[train], report, title="Cox regression of a simulated study")
    summary = model.summary().assign(truth=study.coef)
    is_null = study.coef == 0
    metrics = {
        name: {
            "slope": float(summary[f"coef{suffix}"] @ study.coef / (study.coef @ study.coef)),
            "false_positives": int((summary[f"p{suffix}"][is_null] < 0.05).sum()),
            "calibration_slope": float(ol.Cox(correction=None).fit(risk[:, None], y[test]).coef_[0]),
        }
        for name, suffix, risk in (
            ("textbook", "_uncorrected", (X[test] @ summary["coef_uncorrected"]).to_numpy()),
            ("corrected", "", model.predict(X[test])),
        )
    }
    if as_json:
        print_json({"table": str(out), "report": str(report), **metrics, "summary": serialize_table(summary)})
        return
    print(
        f"Simulated: {_TRAINING_ROWS} patients, {model.n_events_} deaths, {_COVARIATE_COUNT} covariates, half with no "
        "effect.\n"
    )
    _print_examples(summary)
    print()
    rows = [
        [label, ideal, *(format(values[key], format_spec) for values in metrics.values())]
        for label, ideal, key, format_spec in (
            ("size of the effects", "1.00", "slope", ".2f"),
            (f"false positives among {is_null.sum()}", f"{0.05 * is_null.sum():.1f}", "false_positives", "d"),
            ("calibration on new patients", "1.00", "calibration_slope", ".2f"),
        )
    ]
    print_table(["", "ideal", "ML", "corrected"], rows)
    next_command = f"outlast fit {out} --time months --event died"
    print_notes([model.notes_[0], f"Open {report} for the report.", f"Next: {next_command}"])


def _print_examples(summary: pd.DataFrame) -> None:
    """Print the four largest true effects, and the two null effects with the smallest uncorrected p-values."""
    largest = summary.loc[summary["truth"].abs().nlargest(4).index]
    examples = pd.concat([largest, summary[summary["truth"] == 0].nsmallest(2, "p_uncorrected")])
    cells = [
        map(format_p_value if column.startswith("p") else format_fixed, examples[column])
        for column in ("truth", "coef_uncorrected", "p_uncorrected", "coef", "p")
    ]
    print_table(["term", "truth", "ML", "p", "corrected", "p"], zip(examples.index, *cells, strict=True))
