"""outlast screen"""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer
lazy import pandas as pd

import outlast as ol
from outlast.cli import estimators, options
from outlast.cli.options import Text, Texts, option
from outlast.cli.outputs import check_outputs, check_plot_format, describe_outputs, write_plot, write_summary
from outlast.cli.printing import print_json, print_notes, print_table, print_to_stderr
from outlast.cli.results import serialize_table
from outlast.errors import format_count
lazy from outlast.cli.dataset import describe_likely_identifiers, read_dataset, split_column_names
lazy from outlast.cli.joined_files import list_joined_paths
lazy from outlast.io import formatting
lazy from outlast.io.parsing.columns import NameIndex


@options.expand_option_groups
def screen(
    table: options.TablePath,
    *,
    follow_up: options.FollowUpOptions,
    outcome: Annotated[Text, option("COL", "A binary or numeric outcome, instead of --time and --event.")] = None,
    strata: options.Strata = None,
    adjust: Annotated[Texts, option("COL", "A covariate to include in every fit. Repeatable.")] = None,
    method: Annotated[
        Literal["auto", "likelihood-ratio", "score"],
        typer.Option(help="A fit for each covariate, or a score scan. By default, a scan for a large table."),
    ] = "auto",
    refit: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="The top hits that a scan refits. By default its discoveries, 20 to 1,000."
        ),
    ] = None,
    mixed_model: Annotated[
        bool | None,
        typer.Option(
            "--mixed-model/--no-mixed-model",
            help="Allow for related samples and population structure. By default, for genotypes.",
            show_default=False,
        ),
    ] = None,
    covariates: options.CovariateOptions,
    joins: options.JoinOptions,
    reference: options.Reference = None,
    fdr: Annotated[float, typer.Option(metavar="Q", help="The false discovery rate.")] = 0.05,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="The number of covariates to print.")] = 20,
    summary: options.SummaryPath = None,
    plot: Annotated[Path | None, option("FILE.png", "Draw a Manhattan plot, as PNG, SVG or PDF.")] = None,
    as_json: options.Json = False,
    file: options.FileOptions,
) -> None:
    """Test covariates one at a time, with false-discovery control."""
    check_outputs([table, *list_joined_paths(joins)], summary, plot)
    check_plot_format(plot)
    references = options.parse_references(reference)
    roles = options.RoleOptions(strata=strata)
    data = read_dataset(
        table,
        file,
        follow_up,
        roles,
        covariates,
        joins,
        outcome_columns={"outcome": outcome},
        text_columns=references,
        allow_on_disk=True,
    )
    results = ol.screen(
        data.X,
        data.y,
        adjust=split_column_names(adjust, NameIndex(list(data.X.columns))),
        strata=data.roles.get("strata"),
        method=method,
        refit="auto" if refit is None else refit,
        mixed_model="auto" if mixed_model is None else mixed_model,
        q=fdr,
        reference=references,
        categorical=covariates.categorical,
        event_value=follow_up.event_value if outcome else None,
    )
    notes = [*results.attrs["notes"], *data.notes, *describe_likely_identifiers(results.index)]
    write_summary(results, summary)
    if plot is not None:
        write_plot(partial(ol.plots.manhattan, results, q=fdr), plot, 9.0, 3.8)
    print_to_stderr(data.reader_notes)
    if as_json:
        print_json(results.attrs | {"rows": len(data.X), "summary": serialize_table(results), "notes": notes})
        return
    title = estimators.build_estimator(results.attrs["family"], {}).title
    description = "a score scan" if results.attrs["method"] == "score" else "one covariate at a time"
    if results.attrs["mixed_model"]:
        description += ", in a mixed model"
    print(f"{title}, {description}: {format_count(len(data.X), 'row')}\n")
    _print_results(results.dropna(subset="p").sort_values("p", kind="stable").head(top))
    if len(results) > top:
        notes.append(f"Shown: the {top:,} smallest p-values. --summary gives them all.")
    print_notes([*notes, *describe_outputs(plot=plot)])


def _print_results(results: pd.DataFrame) -> None:
    estimates = list(filter(None, ["coef", "se", formatting.get_ratio_column(results)]))
    header = ["term", *(name.replace("_", " ") for name in estimates), "95% interval", "p", "p adjusted", ""]
    rows = [
        [
            str(term),
            *(formatting.format_number(row[name]) for name in estimates),
            formatting.format_interval(row["ci_lower"], row["ci_upper"]),
            *(formatting.format_p_value(row[name]) for name in ("p", "p_adjusted")),
            "beyond chance" if row["beyond_chance"] else "discovery" if row["discovery"] else "",
        ]
        for term, row in results.iterrows()
    ]
    if "refitted" in results:
        header.insert(-1, "refitted")
        for cells, is_refitted in zip(rows, results["refitted"], strict=True):
            cells.insert(-1, "yes" if is_refitted else "no")
    print_table(header, rows)
