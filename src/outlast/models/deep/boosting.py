"""Train a `Forest` for each member with LightGBM, on the piecewise-exponential likelihood of the categorical head.

The members share one binned table. Each gives its own fold a gradient of zero, so its scores there are held out, and
their pooled loss selects the number of trees.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
lazy import lightgbm

from outlast import progress
from outlast.models.deep.architecture import Architecture
from outlast.models.deep.embedding_bag import PADDING
from outlast.models.deep.fitting import Component, Trainer
from outlast.models.deep.forest import DEPTH, SPLIT_COUNT, Forest, list_input_variables, select_inputs
from outlast.models.deep.hazard_table import HazardTable
from outlast.models.deep.trees import as_leaf
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.parallel import map_in_parallel

PARAMETERS = frozendict(
    objective="none", num_leaves=8, max_depth=DEPTH, learning_rate=0.07, lambda_l2=5.0, min_data_in_leaf=20, max_bin=31,
    max_delta_step=2.0, bagging_fraction=0.7, bagging_freq=1, extra_trees=True, deterministic=True, force_col_wise=True,
    feature_pre_filter=False, min_data_in_bin=1, num_threads=1, verbose=-1,
)  # fmt: skip
COLUMN_COUNT_PER_TREE = 75
MAX_TREES = 600
TREES_PER_ROUND = 20  # between updates of the baseline, and checks of the held-out loss
MAX_STALE_ROUNDS = 2


def train_forests(trainer: Trainer, features: Matrix, tables: list[HazardTable], relevance: Matrix) -> Component:
    """Return the forests with a share of 1. Each has the baseline that fits the pooled held-out scores."""
    member_count = int(trainer.config.members)
    inputs = np.asarray(select_inputs(trainer.layout, features))
    parameters: dict[str, Any] = {**PARAMETERS, "feature_fraction": min(COLUMN_COUNT_PER_TREE / inputs.shape[1], 0.5)}
    parameters["lambda_l2"] *= trainer.data.rows_per_subject
    parameters["min_data_in_leaf"] = round(parameters["min_data_in_leaf"] * trainer.data.rows_per_subject)
    table = lightgbm.Dataset(inputs, np.zeros(len(inputs)), params=parameters)
    results = [
        _boost_cause(trainer, table, parameters, hazards, relevance[:, list_input_variables(trainer.layout)])
        for hazards in tables
    ]
    tree_count = max(max(len(trees) for members, _ in results for trees in members), 1)
    architecture: Architecture = replace(
        trainer.build_architecture(), hidden=(), has_linear_path=False, tree_count=tree_count
    )
    forest = architecture.build_network(trainer.layout, np.random.default_rng(0))
    assert isinstance(forest, Forest)
    for cause, (members, _) in enumerate(results):
        for member, trees in enumerate(members):
            for index, tree in enumerate(trees):
                _store_node(forest, (member, cause, index), 0, tree["tree_structure"])
    bias = np.tile(
        forest.head.encode_bias(np.log(np.concatenate([factors for _, factors in results]))), (member_count, 1)
    )
    forest = eqx.tree_at(lambda network: network.head.out.bias, forest, as_leaf(bias))
    return Component(architecture, forest, trainer.validate(forest)[0], tree_count)


def _boost_cause(
    trainer: Trainer, table: lightgbm.Dataset, parameters: dict[str, Any], hazards: HazardTable, relevance: Matrix
) -> tuple[list[list[dict[str, Any]]], Vector]:
    """Return each member's trees, and the baseline's factors."""
    fold, row_count = trainer.dataset.fold, len(trainer.dataset)
    assert fold is not None
    members = range(int(trainer.config.members))
    boosters = [
        lightgbm.Booster(
            parameters | {"seed": trainer.seed % 2**30 + member, "feature_contri": np.sqrt(relevance[member]).tolist()},
            table,
        )
        for member in members
    ]
    scores, is_held_out = np.zeros((len(members), row_count)), 1.0 * (fold != PADDING)
    shares = 1.0 * (fold != np.array(members)[:, None])
    history: list[tuple[float, Vector]] = []
    for round_index in progress.track_items(range(MAX_TREES // TREES_PER_ROUND + 1), "Training the trees"):
        held_out = scores[np.maximum(fold, 0), np.arange(row_count)]
        history.append((hazards.compute_loss(held_out, is_held_out), hazards.fit_baseline(held_out, is_held_out)))
        best = int(np.argmin([loss for loss, _ in history]))
        if round_index >= min(best + MAX_STALE_ROUNDS, MAX_TREES // TREES_PER_ROUND):
            break
        map_in_parallel(lambda member: _add_trees(hazards, boosters[member], shares[member], scores[member]), members)
    trees: list[Any] = [booster.dump_model(best * TREES_PER_ROUND)["tree_info"] if best else [] for booster in boosters]
    return trees, history[best][1]


def _add_trees(hazards: HazardTable, booster: lightgbm.Booster, share: Vector, scores: Vector) -> None:
    """Grow one round's trees on the rows with a nonzero `share`, and update `scores`."""
    exposure = share * linalg.matvec(hazards.exposure, hazards.fit_baseline(scores, share))

    def compute_derivatives(predictions: Vector, _: object) -> tuple[Vector, Vector]:
        expected = exposure * np.exp(predictions)
        return expected - share * hazards.events, expected

    def read_scores(predictions: Vector, _: object) -> tuple[str, float, bool]:
        scores[:] = predictions
        return "", 0.0, False

    for _ in range(TREES_PER_ROUND):
        booster.update(fobj=compute_derivatives)
    booster.eval_train(read_scores)  # the one public way to the scores without predicting again


def _store_node(forest: Any, tree: tuple[int, int, int], index: int, node: dict[str, Any]) -> None:
    """Write LightGBM's `node` and its descendants into the NumPy arrays of `forest`."""
    is_leaf = "leaf_value" in node
    forest.values[*tree, index] = node["leaf_value" if is_leaf else "internal_value"]
    if index >= SPLIT_COUNT:
        return
    if not is_leaf:
        threshold = np.float32(min(node["threshold"], 1e30))
        if float(threshold) > node["threshold"]:  # rounding up would send an input that equals the result left
            threshold = np.nextafter(threshold, np.float32(-np.inf))
        forest.columns[*tree, index], forest.thresholds[*tree, index] = node["split_feature"], threshold
        # A column that was never missing in training treats a missing value as its median.
        is_left = node["default_left"] if node["missing_type"] == "NaN" else threshold >= 0
        forest.sends_missing_right[*tree, index] = not is_left
    for side, child in enumerate((node, node) if is_leaf else (node["left_child"], node["right_child"]), 1):
        _store_node(forest, tree, 2 * index + side, child)
