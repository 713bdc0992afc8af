"""outlast plan"""

import math
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import outlast as ol
from outlast.cli import options
from outlast.cli.options import option
from outlast.cli.outputs import check_outputs, check_plot_format, write_plot
from outlast.cli.printing import print_json, print_notes, print_table
from outlast.cli.results import serialize_table
from outlast.errors import InputError
lazy from outlast.io.formatting import format_fixed


def plan(
    covariates: Annotated[int | None, option("P", "The coefficients to be fitted; for two arms, by default 1.")] = None,
    hazard_ratio: Annotated[float | None, option("HR", "The hazard ratio to detect between two arms.")] = None,
    effect: Annotated[float | None, option("B", "Instead: the LOGARITHM of a hazard or odds ratio, per SD.")] = None,
    margin: Annotated[float | None, option("RATIO", "For non-inferiority: the ratio to exclude.")] = None,
    median_survival: Annotated[float | None, option("T", "The control arm's median time to the event.")] = None,
    accrual: Annotated[float | None, option("T", "The duration of recruitment, in the same unit.")] = None,
    follow_up: Annotated[float | None, option("T", "The time from the last entry to the analysis.")] = None,
    dropout: Annotated[float | None, option("FRACTION", "Of patients lost in each unit of time.")] = None,
    censoring: Annotated[
        float, typer.Option(metavar="FRACTION", help="Without an event, if there is no --follow-up.")
    ] = 0.0,
    signal: Annotated[float | None, option("S", "The SD of the true linear predictor; by default 1.")] = None,
    power: Annotated[float | None, option("FRACTION", "The target power; 0.8 if there is an effect.")] = None,
    calibration: Annotated[float | None, option("SLOPE", "The target for maximum likelihood; otherwise 0.9.")] = None,
    patients: Annotated[int | None, option("N", "Evaluate this sample size.")] = None,
    level: Annotated[float, typer.Option(metavar="ALPHA", help="Of the two-sided test.")] = 0.05,
    exposed: Annotated[float | None, option("FRACTION", "Treated or exposed; with a ratio, by default half.")] = None,
    explained: Annotated[float, typer.Option(metavar="FRACTION", help="Of its variance, by other covariates.")] = 0.0,
    model: Annotated[str, typer.Option(metavar="cox|logistic|linear|ordinal", help="The regression.")] = "cox",
    prevalence: Annotated[float | None, option("FRACTION", "Of a binary outcome's event; by default half.")] = None,
    classes: Annotated[int | None, option("K", "An ordered outcome's equally common classes; by default 3.")] = None,
    link: Annotated[options.Text, option("loglog|cloglog|logit", "For an ordered outcome.")] = None,
    plot: Annotated[Path | None, option("FILE.png", "Draw the plan, as PNG, SVG or PDF.")] = None,
    as_json: options.Json = False,
) -> None:
    """Compute the sample size of a study, or what to expect of a given size."""
    if covariates is None and hazard_ratio is None and margin is None:
        raise InputError("Missing option '--covariates'. For a two-arm trial, --hazard-ratio or --margin is enough.")
    check_outputs([], None, plot)
    check_plot_format(plot)
    result = ol.replica.plan(
        1 if covariates is None else covariates, effect, hazard_ratio=hazard_ratio, margin=margin, censoring=censoring,
        median_survival=median_survival, accrual=accrual, follow_up=follow_up, dropout=dropout, signal=signal,
        power=power, calibration=calibration, patients=patients, level=level, exposed=exposed, explained=explained,
        family=model, prevalence=prevalence, classes=classes, link=link,
    )  # fmt: skip
    if plot is not None:
        write_plot(partial(ol.plots.plan, result), plot, 6.4, 4.4)
    table = result.table()
    if as_json:
        print_json(result.to_dict() | {"table": serialize_table(table)})
        return
    has_events = model in ("cox", "logistic")
    columns = {
        "patients": [f"{size:,} *" if size == result.patients else f"{size:,}" for size in table.index],
        "events": [f"{count:,.0f}" if has_events else "" for count in table["events"]],
        "power": ["" if math.isnan(value) else f"{value:.0%}" for value in table["power"]],
        "se": list(map(format_fixed, table["se"])),
    }
    predictions = {
        "concordance": list(map(format_fixed, table["concordance"])),
        "ML bias": ["no fit" if math.isinf(kappa) else f"{kappa - 1:+z.0%}" for kappa in table["kappa"]],
        "ML calibration": list(map(format_fixed, table["calibration"])),
    }
    if result.describes_predictions:
        columns |= predictions
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    print_table(list(columns), zip(*columns.values(), strict=True))
    print_notes(result.notes)
