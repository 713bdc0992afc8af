"""The options of `outlast fit` that analyse a trial."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import outlast as ol
from outlast.cli import options
from outlast.cli.estimators import Model
from outlast.cli.options import Text, Texts, option
from outlast.errors import InputError
lazy from outlast.cli.dataset import TableDataset, split_column_names
lazy from outlast.io.parsing import columns
lazy from outlast.io.tables.writing import DOCUMENT_SUFFIXES
lazy from outlast.models.regression.estimator import Regression
lazy from outlast.trials.analysis import TrialResults, find_control_arm
lazy from outlast.trials.baseline import MAX_ARMS
lazy from outlast.trials.refitting import list_selection


@dataclass(frozen=True)
class TrialOptions:
    treatment: Annotated[Text, option("COL", "The arms of a trial: compare them, in the report too.")] = None
    subgroup: Annotated[
        Texts, option("COL[=CUT,...]", "A subgroup variable, with any cut points of a number. Repeatable.")
    ] = None
    times: Annotated[Text, option("T1,T2", "The times at which the arms' survival is compared.")] = None
    rmst_horizon: Annotated[float | None, option("T", "The upper limit of the restricted mean survival time.")] = None
    tables: Annotated[Path | None, option("FILE.docx", "Write the trial's tables as Word, LaTeX or Markdown.")] = None

    def check(self) -> None:
        """Raise InputError for an option that cannot apply, before any data are read."""
        if self.treatment is None and (names := list(options.drop_unset(vars(self)))):
            raise InputError(f"{options.format_flag(names[0])} needs --treatment COL.")
        if self.tables is not None and self.tables.suffix.lower() not in DOCUMENT_SUFFIXES:
            raise InputError(f"--tables takes a file that ends in {', '.join(DOCUMENT_SUFFIXES)}.")
        options.parse_times(self.times or "")

    def configure_estimator(self, estimator: Model, dataset: TableDataset) -> None:
        """Make the treatment a category that no penalty shrinks, with any arm named as a control as its reference."""
        if self.treatment is None:
            return
        if not isinstance(estimator, Regression):
            raise InputError("--treatment needs a regression, such as --model cox.")
        lookup = columns.NameIndex(list(dataset.X.columns))
        name = lookup.names[lookup.require(self.treatment, " for --treatment")]
        levels = columns.encode_levels(dataset.X[name], name)[1]
        parameters = estimator.get_params()
        if 2 < len(levels) <= MAX_ARMS:
            estimator.set_params(categorical=[*list_selection(parameters["categorical"]), name])
        reference = dict(parameters["reference"] or {})
        if (control := find_control_arm(levels)) and columns.NameIndex(list(reference)).find(name) is None:
            estimator.set_params(reference=reference | {name: control})
        is_covariate = parameters["formula"] is None and name not in dataset.role_sources
        if "unpenalized" in parameters and is_covariate and name not in list_selection(parameters["auxiliary"]):
            estimator.set_params(unpenalized=[*list_selection(parameters["unpenalized"]), name])

    def analyze(self, model: Model, dataset: TableDataset) -> TrialResults | None:
        if self.treatment is None:
            return None
        assert isinstance(model, Regression)
        subgroups = None if self.subgroup is None else _parse_subgroups(self.subgroup, list(dataset.X.columns))
        times = options.parse_times(self.times or "")
        return ol.analyze_trial(
            model, dataset.X, dataset.y, self.treatment, subgroups, times=times, rmst_horizon=self.rmst_horizon
        )


def _parse_subgroups(texts: list[str], names: list[str]) -> dict[str, list[float] | None]:
    """Parse values such as "sex", "sex,stage", "age=50,65" and "none"."""
    lookup = columns.NameIndex(names)
    cuts_by_name: dict[str, list[float] | None] = {}
    for text in texts:
        name, separator, cuts = text.rpartition("=")
        if separator and lookup.find(text) is None:
            try:
                cuts_by_name[name] = [float(cut) for cut in cuts.split(",")]
            except ValueError:
                raise InputError(f"--subgroup takes cut points as numbers, such as age=50,65, not {text!r}.") from None
        elif text != "none" or lookup.find(text) is not None:
            cuts_by_name |= dict.fromkeys(split_column_names([text], lookup))
    return cuts_by_name
