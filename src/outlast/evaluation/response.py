"""Score and cross-validate regressions whose outcome is one column, not a time to an event."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.data.encoding import Frame
from outlast.data.roles import merge_groupings
from outlast.data.splitting import RandomState
from outlast.evaluation.scores import Scores, assign_blocks
from outlast.evaluation.subgroups import MIN_EVENTS, Subgroup
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing.columns import read_group_codes
from outlast.models.glm.base import GlmRegression
from outlast.models.glm.classifiers import Classifier
from outlast.models.glm.scores import ScoredRows
from outlast.models.regression.estimator import CONFIG_FIELDS
from outlast.numerics.arrays import Index, Mask

NULL_MODEL_NAME = "intercept only"
_MIN_SUBGROUP_ROWS = 20


class ResponseData(NamedTuple):
    """`roles` are the sample_weight, cluster and offset that were passed. `groups` is a column, or None."""

    X: TableLike
    y: ArrayLike
    roles: dict[str, ArrayLike]
    groups: ArrayLike | None

    def read_groups(self) -> Index | None:
        """Return codes that join the rows of a group or a cluster, or None if the rows are independent."""
        frame = Frame(self.X)
        groupings: list[Index | None] = [
            read_group_codes(frame.resolve_column(column, role), role, frame.row_count)
            for role, column in (("groups", self.groups), ("cluster", self.roles.get("cluster")))
            if column is not None
        ]
        return merge_groupings(groupings, frame.row_count) if groupings else None


class ResponseValidation(NamedTuple):
    """The `scores` of out-of-sample `rows`, whose positions in the table are `row_indices`. `model` computes them."""

    model: GlmRegression
    rows: ScoredRows
    row_indices: Index
    groups: Index
    scores: Scores

    def score_subgroup(self, mask: Mask) -> Subgroup:
        """Score the table's rows in `mask`."""
        is_selected = mask[self.row_indices] & (self.rows.weights > 0)
        rows = self.rows.select_rows(is_selected)
        counts = {"rows": len(rows.y), "patients": len(rows.y)}
        reason = f"under {_MIN_SUBGROUP_ROWS} rows" if len(rows.y) < _MIN_SUBGROUP_ROWS else ""
        if isinstance(self.model, Classifier) and len(rows.y) - np.bincount(rows.y, minlength=1).max() < MIN_EVENTS:
            reason = f"under {MIN_EVENTS} in a class"
        scores = Scores.build_empty() if reason else self.scores
        if not (reason or mask.all()):
            groups = self.groups[is_selected] if np.ptp(self.groups[is_selected]) else np.arange(len(rows.y))
            scores = _jackknife_scores(self.model, rows, *assign_blocks(groups, rows.weights > 0, rows.eta, rows.y))
        return Subgroup(counts, {"": scores}, dict.fromkeys(self.scores.values.index, reason))


def score_fitted_model(model: GlmRegression, data: ResponseData) -> ResponseValidation:
    rows = model.predict_scored_rows(data.X, data.y, data.roles.get("sample_weight"), data.roles.get("offset"))
    row_indices = np.arange(len(rows.y))
    groups = data.read_groups()
    if groups is None:
        groups = row_indices
    scores = _jackknife_scores(model, rows, *assign_blocks(groups, rows.weights > 0, rows.eta, rows.y))
    return ResponseValidation(model, rows, row_indices, groups, scores)


def cross_validate_estimators(
    estimators: Mapping[str, GlmRegression], data: ResponseData, fold_count: int, random_state: RandomState
) -> tuple[dict[str, ResponseValidation], str]:
    """Return the scores of `estimators` on the same folds and jackknife blocks, and a note on the folds."""
    groups = data.read_groups()
    # A fit without covariates supplies the coding of the outcome, which clones fitted on a fold cannot.
    null_models = {
        name: build_null_model(estimator).fit_for_prediction(data.X, data.y, **data.roles)
        for name, estimator in estimators.items()
    }
    first = next(iter(null_models.values()))
    roles = first.resolve_roles(data.X, **data.roles)
    held_out = first.split_rows(data.X, data.y, roles, fold_count, groups, random_state)
    folds, row_indices = np.nonzero(held_out)
    codes = row_indices if groups is None else groups[row_indices]
    blocks = assign_blocks(
        codes, np.ones(len(codes), dtype=bool), first.target_.read_values(data.y, len(data.y))[row_indices]
    )
    validations = {}
    for name, estimator in estimators.items():
        rows = null_models[name].predict_held_out(estimator, data.X, data.y, roles, held_out)
        scores = _jackknife_scores(null_models[name], rows, *blocks)
        validations[name] = ResponseValidation(null_models[name], rows, row_indices, codes, scores)
        is_constant = all(np.ptp((rows.eta - rows.offset)[folds == fold]) < 1e-12 for fold in np.unique(folds))
        if is_constant and "calibration_slope" in scores.values:  # the predictor varies only between folds
            scores.values["calibration_slope"] = np.nan
    grouping = "" if groups is None else f", keeping each of {groups.max() + 1:,} groups together"
    return validations, f"{fold_count}-fold cross-validation{grouping}."


def build_null_model(estimator: GlmRegression) -> GlmRegression:
    """Return an estimator of the same family and outcome coding, with only an intercept."""
    options = {name: value for name, value in estimator.get_params().items() if name not in CONFIG_FIELDS - {"robust"}}
    return type(estimator)().set_params(**options, formula="1")


def _jackknife_scores(model: GlmRegression, rows: ScoredRows, blocks: Index, block_count: int) -> Scores:
    values = pd.Series(model.compute_scores(rows.select_rows(blocks >= 0)))
    subsets = (rows.select_rows(blocks != block) for block in range(block_count))
    replicates = [model.compute_scores(subset) for subset in subsets if len(subset.y)]
    factor = (block_count - 1) ** 2 / block_count
    return Scores(values, pd.DataFrame(replicates, columns=values.index, dtype=float), factor)
