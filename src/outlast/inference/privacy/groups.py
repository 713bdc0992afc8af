"""The small levels and strata that a default model file omits."""

import numpy as np

from outlast.data.privacy.inferred_groups import infer_small_levels
from outlast.data.privacy.small_groups import MIN_SUBJECTS, SmallGroups
from outlast.errors import InputError, format_count, format_list
from outlast.inference.fitted_columns import FittedColumns
from outlast.inference.results import RegressionResult


def infer_small_groups(result: RegressionResult) -> SmallGroups:
    """Estimate the groups of a model from a file of format 1 or 2, which does not record their sizes.

    A stratum with fewer than MIN_SUBJECTS events counts as small. Raises InputError if an interaction may have a small
    cell.
    """
    columns, counts, parameters = result.columns, result.counts, result.parameters
    basis = infer_small_levels(columns.encoder, columns.centre, columns.imputer, min(counts.rows, counts.patients))
    if basis is None:
        raise InputError(
            "This model came from an older file, which does not show that each cell of its interactions has at least "
            f"{MIN_SUBJECTS} subjects. Refit it, or save it with keep_private=True."
        )
    event_counts, last_times = np.zeros((2, len(result.roles.strata_levels)))
    if result.roles.strata_levels:
        for grid, baseline in zip(parameters.grids, parameters.baselines, strict=True):
            event_counts += [baseline.event_counts[span].sum() for span in grid.stratum_slices]
            last_times = np.maximum(last_times, [grid.times[span].max(initial=0.0) for span in grid.stratum_slices])
    is_small = event_counts < MIN_SUBJECTS
    last_time = np.nan if is_small.all() else float(last_times[~is_small].max())
    return SmallGroups(*basis, (), np.flatnonzero(is_small), last_time, MIN_SUBJECTS)


def describe_omissions(columns: FittedColumns) -> list[str]:
    """Return sentences on what a default file omits, and what the loaded model then cannot do."""
    groups = columns.small_groups
    if groups is None or groups.is_redacted:
        return []
    sentences = []
    if groups.has_levels:
        names = format_list(columns.encoder.column_names[column] for column in groups.involved_columns)
        sentences.append(
            f"The model file leaves out the covariate summaries of levels with fewer than {MIN_SUBJECTS} subjects "
            f"(in {names}), so the loaded model gives no joint tests, contrasts or curve intervals for them."
        )
    if len(groups.strata):
        strata = format_count(len(groups.strata), "stratum", "strata")
        sentences.append(
            f"The model file leaves out the labels and times of {strata} with fewer than {MIN_SUBJECTS} subjects, so "
            "the loaded model predicts no curves there."
        )
    return sentences
