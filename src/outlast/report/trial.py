"""The sections of a trial's report."""

from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from outlast import plots
from outlast.errors import format_count, format_list
from outlast.io.formatting import capitalize_first
from outlast.io.journal_numbers import format_p_statement
from outlast.io.tables.journal import format_journal_table
from outlast.plots.subgroups import compute_subgroup_height
from outlast.report.blocks import Block, Image, Section, render_image
from outlast.report.tables import TextTable
from outlast.trials.analysis import TrialResults
from outlast.trials.effects import ADJUSTED, format_effect
from outlast.trials.refitting import list_selection

_MAX_NAMES = 20


def summarize_trial(trial: TrialResults) -> list[str]:
    """Return a paragraph on each arm's effects, adjusted where they can be, and the notes."""
    name, ((_, reference), *others) = trial.fit.arms.name, trial.fit.arms.titles.items()
    paragraphs = []
    for arm, title in others:
        sentences = []
        for _, rows in trial.effects[trial.effects["arm"] == arm].groupby("measure", sort=False):
            is_adjusted = rows["analysis"].str.startswith(ADJUSTED)
            sentences += [
                _describe_effect(row) for _, row in (rows[is_adjusted] if is_adjusted.any() else rows).iterrows()
            ]
        paragraphs.append(" ".join([f"{title} vs {reference}, with 95% confidence intervals.", *sentences]))
    if not _is_randomised(trial):
        paragraphs.append(f"Unless {name} was assigned at random, these differences may be confounded.")
        if "randomized" in trial.fit.model.get_params():
            paragraphs[-1] += " If it was, say so with randomized= (--randomized)."
    return [*paragraphs, *trial.notes]


def build_trial_sections(trial: TrialResults, data_notes: list[str]) -> list[Section]:
    baseline = [] if trial.baseline is None else _tabulate(trial.baseline)
    sections = [
        Section("Patients at baseline", [*baseline, *data_notes]),
        Section("Outcome by arm", [*([image] for image in _render_curves(trial)), *_tabulate(trial.arms)]),
        *(Section(caption, _tabulate(table)) for caption, table in trial.effect_tables.items()),
    ]
    subgroups: list[Block] = []
    for part, table in trial.subgroups.items():
        (_, reference), *others = trial.fit.arms.titles.items()
        for arm, title in others:
            caption = f"{title} vs {reference} in each subgroup. The dashed line is the overall effect."
            caption = f"{capitalize_first(part)}: {caption}" if part else caption
            draw = partial(plots.subgroup_forest, table, arm)
            subgroups.append([render_image(draw, caption, compute_subgroup_height(table), is_wide=True)])
        subgroups.append(" ".join(table.attrs["notes"][1:]))
    if subgroups:
        subgroups.append(
            "Judge a difference between subgroups by its P for interaction, not by whether each interval excludes no "
            "effect. These P-values are not adjusted for the number of subgroup variables."
        )
        sections.append(Section("Subgroups", subgroups))
    return sections


def describe_trial_methods(trial: TrialResults) -> str:
    """Return the sentences on everything but the model itself."""
    fit, patients, effects = trial.fit, trial.patients, trial.effects
    name, titles = fit.arms.name, list(fit.arms.titles.values())
    size = format_count(trial.arms["Patients"].sum(), "patient")
    sentences = [
        f"We analysed {size}, {'randomised to' if _is_randomised(trial) else 'in the arms'} {_join_names(titles)}, "
        f"with {titles[0]} as the reference."
    ]
    if trial.baseline is not None:
        sentences.append("Balance at baseline was described by standardised mean differences.")
    if patients.y is not None and not patients.has_exact_times:
        sentences.append("Survival was estimated by Turnbull's method.")
    elif patients.y is not None:
        if patients.y.causes:
            sentences.append("Cumulative incidence was estimated by the Aalen-Johansen method.")
        else:
            sentences.append("Survival was estimated by the Kaplan-Meier method, with log-log confidence intervals.")
        if trial.arms.attrs["tests"]:
            test = "Gray's test" if patients.y.causes else "the log-rank test"
            sentences.append(f"The arms were compared by {test}{' within strata' if 'strata' in fit.roles else ''}.")
        sentences.append(
            "Unadjusted absolute differences and restricted means came from these curves. Median follow-up was "
            "estimated by the reverse Kaplan-Meier method."
        )
    if covariates := [covariate for covariate in fit.model.columns_used_ if covariate != name]:
        sentences.append(
            f"Effects were adjusted for {_join_names(covariates)} by the model below; the unadjusted "
            f"estimate came from that model with {name} as its only covariate."
        )
    if ((effects["analysis"] == ADJUSTED) & effects["arm_value"].notna()).any():
        sentences.append(
            "Adjusted absolute differences were obtained by regression standardisation: the model's curves were "
            "averaged over all patients, as if each were in one arm and then in the other."
        )
    for table in list(trial.subgroups.values())[:1]:
        sentences.append(
            "For each subgroup variable, the model was refitted with that variable and its interaction with "
            f"{name}, which was tested by Wald's test."
        )
        if table["p_trend"].notna().any():
            sentences.append("A continuous variable was divided into intervals, and also tested as a linear trend.")
    return " ".join([*sentences, "These tests were two-sided, and not adjusted for multiple comparisons."])


def _join_names(names: list[str]) -> str:
    if len(names) == 1 or len(names) > _MAX_NAMES:
        return format_list(names, _MAX_NAMES, quote=False)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _is_randomised(trial: TrialResults) -> bool:
    return trial.fit.arms.name in list_selection(trial.fit.model.get_params().get("randomized"))


def _describe_effect(row: pd.Series) -> str:
    test = f", {statement}" if (statement := format_p_statement(row["p"])) else ""
    label = f"{row['measure']} ({row['analysis'].lower()})"
    if pd.isna(row["arm_value"]):
        return f"{label}: {format_effect(row)}{test}."
    unit = " percentage points" if row["unit"] == "probability" else ""
    return f"{label}: a difference of {format_effect(row)}{unit}{test}."


def _tabulate(table: pd.DataFrame) -> list[Block]:
    formatted = format_journal_table(table)
    header = [name.replace("(n = ", "(n\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}") for name in formatted.header]
    return [TextTable(header, formatted.rows), " ".join(formatted.notes)]


def _render_curves(trial: TrialResults) -> list[Image]:
    patients = trial.patients
    if (y := patients.y) is None:
        return []
    groups = patients.arms.cat.rename_categories(trial.fit.arms.titles)
    options = {"groups": groups, "sample_weight": patients.weights, "robust": patients.robust}
    height = 3.6 + 0.22 * len(trial.arms)
    caveat = " The bands do not allow for the clusters." if "cluster" in patients.roles and y.subject is None else ""
    if not patients.has_exact_times:
        caption = "Turnbull's estimate by arm. Inside a box, the data do not identify the curve."
        return [render_image(partial(plots.turnbull, y, **options), caption, is_wide=True)]
    if y.causes:
        return [
            render_image(
                partial(plots.incidence, y, cause=cause, at_risk=True, **options),
                f"Aalen-Johansen estimate of the incidence of cause {cause} by arm, with 95% bands.{caveat}",
                height,
                is_wide=True,
            )
            for cause in getattr(trial.fit.model, "causes_", y.causes)
        ]

    def draw(ax: Axes) -> None:
        plots.kaplan_meier(y, medians=True, ax=ax, **options)
        for _, _, p in trial.arms.attrs["tests"].values():
            ax.text(1, 1.02, f"Log-rank {format_p_statement(p)}", transform=ax.transAxes, ha="right", size="small")

    caption = "Kaplan-Meier estimate by arm, with 95% bands. Ticks mark censoring, and dotted lines the medians."
    return [render_image(draw, caption + caveat, height, is_wide=True)]
