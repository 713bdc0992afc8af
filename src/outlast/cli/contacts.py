"""outlast contacts"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import outlast as ol
from outlast.cli import options
from outlast.cli.options import option
from outlast.cli.outputs import check_outputs, check_plot_format, describe_outputs, write_plot
from outlast.cli.printing import print_json, print_notes, print_table
from outlast.errors import InputError, format_count
lazy from outlast.io.formatting import format_number
lazy from outlast.io.tables import write_table


def contacts(
    alignment: Annotated[Path, typer.Argument(metavar="ALIGNMENT", help="A FASTA, A2M, A3M or Stockholm file.")],
    top: Annotated[int | None, typer.Option(metavar="N", min=1, help="Pairs to show; by default one per site.")] = None,
    separation: Annotated[int, typer.Option(metavar="N", min=1, help="The minimum distance along the chain.")] = 5,
    identity: Annotated[float, typer.Option(metavar="FRACTION", help="The identity threshold for reweighting.")] = 0.8,
    prior_width: Annotated[float | None, option("X", "A smaller width shrinks the couplings more.")] = None,
    alphabet: Annotated[str, typer.Option(metavar="auto|protein|dna|rna", help="Or the letters.")] = "auto",
    out: Annotated[Path | None, option("MODEL", "Save the model.")] = None,
    summary: Annotated[Path | None, option("TABLE", "Write every pair to a file.")] = None,
    plot: Annotated[Path | None, option("MAP.png", "Draw the contact map: PNG, PDF or SVG.")] = None,
    as_json: options.Json = False,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Predict which sites of a protein are in contact."""
    check_outputs([alignment], summary, out, plot)
    check_plot_format(plot)
    sequences = ol.graphical.read_alignment(alignment, encoding)
    site_count = len(sequences[0])
    if 1 < site_count <= separation:
        raise InputError(f"No two of the {site_count:,} sites are {separation:,} apart; lower --separation.")
    model = ol.Potts("auto" if prior_width is None else prior_width, identity, alphabet).fit(sequences)
    pairs = model.contacts(separation)
    top_pairs = pairs.head(top or site_count)
    if out is not None:
        model.save(out)
    if summary is not None:
        write_table(pairs, summary)
    if plot is not None:
        write_plot(partial(ol.plots.contact_map, model, len(top_pairs), separation=separation), plot, 6.0, 5.2)
    if as_json:
        record = {
            "sequences": model.n_sequences_,
            "effective_sequences": model.effective_sequences_,
            "sites": site_count,
            "alphabet": model.alphabet_,
            "prior_width": model.prior_width_,
            "contacts": top_pairs.to_dict("records"),
            "notes": model.notes_,
        }
        print_json(record)
        return
    print(
        f"{model.title}: {format_count(site_count, 'site')}, {format_count(model.n_sequences_, 'sequence')} "
        f"worth {model.effective_sequences_:,.0f} independent ones\n"
    )
    rows = [(str(i), str(j), format_number(score)) for i, j, score in top_pairs.itertuples(index=False)]
    print_table(list(top_pairs), rows)
    description = (
        f"Shown: the best {len(top_pairs):,} of {format_count(len(pairs), 'pair')} at least {separation:,} sites "
        "apart. Sites count from 1, without insertions. A score ranks the pairs, and is not a probability."
    )
    print_notes([description, *model.notes_, *describe_outputs(model=out, pairs=summary, map=plot)])
