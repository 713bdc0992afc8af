"""outlast simulate"""

from pathlib import Path
from typing import Annotated

import typer
lazy import pandas as pd

import outlast as ol
from outlast.cli import options
from outlast.cli.outputs import check_outputs
from outlast.errors import InputError, check_option, format_count
lazy from outlast.io.tables import write_table

_DEFAULT_PATIENTS = frozendict(hospital=300_000, study=400)
_MAX_STUDY_CELLS = 200_000_000


def simulate(
    dataset: Annotated[str, typer.Argument(metavar="hospital|study", help="Health records in MEDS, or one table.")],
    out: Annotated[Path, options.option("PATH", "A new directory for the records, or the table's file.")],
    patients: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default 300,000; in a study 400.")
    ] = None,
    covariates: Annotated[int, typer.Option(metavar="P", min=1, help="In a study. The first half have effects.")] = 100,
    censoring: Annotated[float, typer.Option(metavar="FRACTION", min=0, max=0.99, help="In a study.")] = 0.4,
    seed: options.Seed = 0,
) -> None:
    """Write simulated data with known parameters."""
    check_option("The data set", dataset, tuple(_DEFAULT_PATIENTS))
    patients = patients or _DEFAULT_PATIENTS[dataset]
    if dataset == "hospital":
        ol.simulate.hospital(out, patients, seed)
    else:
        check_outputs([], out)
        if patients * covariates > _MAX_STUDY_CELLS:
            raise InputError(f"A study is limited to {_MAX_STUDY_CELLS:,} cells; use fewer patients or covariates.")
        study = ol.simulate.cox_study(patients, covariates, censoring=censoring, random_state=seed)
        outcome = pd.DataFrame({"time": study.y.time, "event": study.y.event.astype(int)})
        write_table(pd.concat([outcome, pd.DataFrame(study.X).add_prefix("x")], axis=1), out)
    print(f"Saved {format_count(patients, 'simulated patient')} as {out}.")
