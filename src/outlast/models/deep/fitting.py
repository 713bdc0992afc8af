"""Train architectures with early stopping on held-out subjects, and assemble the fitted model."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from outlast import progress
from outlast.data.encoding.sparse_records import list_arrays
from outlast.data.ordering import compute_ranks
from outlast.data.splitting import assign_group_folds
from outlast.errors import InputError
from outlast.io.notes import NoteTemplate, emit_warnings
from outlast.models.deep import training
from outlast.models.deep.architecture import Architecture, Ensemble, Network
from outlast.models.deep.batches import Dataset
from outlast.models.deep.checkpoint import Checkpoint
from outlast.models.deep.config import MAX_EPOCH_ROWS, DeepConfig
from outlast.models.deep.embedding_bag import PADDING
from outlast.models.deep.inputs import TrainingData
from outlast.models.deep.model import DeepModel
from outlast.models.deep.preprocessing import LazyFeatures, thin_rows
from outlast.models.deep.resident import move_to_device
from outlast.models.deep.timeline import fit_timelines
from outlast.models.deep.trees import as_leaf
from outlast.models.deep.weight_keys import flatten_weights
from outlast.numerics.arrays import Index, Matrix, Vector

MAX_HELD_OUT_SUBJECTS = 25_000  # over all members
MAX_VALIDATION_ROWS = 120_000  # a subject's consecutive rows are nearly redundant
MIN_TUNING_CASES = 200  # subjects with an event; with fewer, early stopping on the tuning split would be erratic
MAX_STORED_CELLS = 60_000_000  # of features; a larger cohort has them computed for each batch
EPOCH_ROWS_PER_SUBJECT = 2  # a pass over all rows of a cohort could overfit before the first validation
MIN_IMPROVEMENT = 2e-4  # nats per row
_DIVERGED = NoteTemplate(
    "training_diverged",
    "Training the {stage} stopped in epoch {epoch}: its weights overflowed, so the loss was not finite. The best "
    "weights, from epoch {best_epoch}, are kept. Lower the learning_rate.",
    is_warning=True,
)


class Run(NamedTuple):
    """The state after an epoch. `log_likelihood` is each validation row's, under the best weights."""

    state: training.TrainState
    best_network: Network
    log_likelihood: Vector
    losses: Vector  # by epoch, starting before the first
    epoch: Index

    @property
    def best_epoch(self) -> int:
        return int(np.nanargmin(self.losses))

    @property
    def best_loss(self) -> float:
        return float(np.nanmin(self.losses))

    @property
    def has_diverged(self) -> bool:
        return not np.isfinite(self.losses[int(self.epoch)])

    def should_stop(self, config: DeepConfig) -> bool:
        last_improved_epoch = int(np.argmax(self.losses <= self.best_loss + MIN_IMPROVEMENT))
        return self.has_diverged or int(self.epoch) >= min(config.max_epochs, last_improved_epoch + config.patience)


class Component(NamedTuple):
    """A trained ensemble, with each validation row's held-out `log_likelihood`, and its `share` of the mixture."""

    architecture: Architecture
    network: Network
    log_likelihood: Vector
    epochs: int
    share: float = 1.0

    @classmethod
    def from_run(cls, architecture: Architecture, run: Run) -> Component:
        return cls(architecture, run.best_network, run.log_likelihood, run.best_epoch)


class Trainer:
    """The folds, timeline and checkpoint of one fit, which all its training runs share."""

    def __init__(self, data: TrainingData, config: DeepConfig) -> None:
        if data.y.cause is not None and (config.likelihood != "categorical" or config.is_paper):
            raise InputError("Competing risks need likelihood='categorical', and no preset; or fit y.for_cause(label).")
        self.data = data
        self.config = config
        self.layout = data.preprocessor.layout
        self.notes = list(data.notes)
        self.seed = int(np.random.default_rng(config.random_state).integers(2**62))
        fold = _assign_folds(data, int(config.members), np.random.default_rng(self.seed))
        validation_rows = thin_rows(np.flatnonzero(fold != PADDING), MAX_VALIDATION_ROWS)
        self.validation_fold = np.full(len(fold), PADDING)
        self.validation_fold[validation_rows] = fold[validation_rows]
        # Each member's baseline excludes its fold. Otherwise the untrained model would score best, and training stop.
        rows = np.flatnonzero(data.weight > 0)
        weights = [data.weight[rows], *((data.weight * (fold != member))[rows] for member in range(config.members))]
        self.timeline, *timelines = fit_timelines(data.y[rows], weights, config.bins, config.is_paper)
        self._baselines = jax.tree.map(lambda *leaves: np.stack(leaves), *(member.baseline for member in timelines))
        X = data.X.to_dense() if len(data.y) * self.layout.width <= MAX_STORED_CELLS else data.X
        features = data.preprocessor.build_features(X.values)
        targets = self.timeline.build_targets(data.y)
        self.dataset = move_to_device(Dataset(features, X.codes, targets, data.weight, fold))
        self._checkpoint = None if config.checkpoint is None else Checkpoint(config.checkpoint, self._hash_inputs())

    def build_architecture(self) -> Architecture:
        config = self.config
        distribution: str = config.base if config.likelihood == "flow" else config.likelihood
        if distribution == "categorical":
            distribution = "softmax" if config.is_paper else "hazards"
        return Architecture(
            distribution=distribution,
            bins=len(self.timeline.edges) - 1,
            flow=tuple(config.flow) if config.likelihood == "flow" else (),
            hidden=tuple(map(int, config.hidden)),
            activation="relu" if config.is_paper else "silu",
            has_linear_path=not config.is_paper,
            members=int(config.members),
            cause_count=max(len(self.data.y.causes), 1),
        )

    def build_hyperparameters(self) -> training.Hyperparameters:
        config, dataset = self.config, self.dataset
        return training.Hyperparameters(
            learning_rate=config.learning_rate,
            weight_decay=config.weight_decay,
            averaging_rate=None if config.is_paper else min(0.02, 0.5 * config.batch_size / len(dataset)),
            roughness=1 / (config.smoothness**2 * len(dataset)),
            dropout=config.dropout or None,
            masking=as_leaf(dataset.compute_masking_rates(self.layout, config.masking)) if config.masking else None,
        )

    def train_ensemble(
        self,
        stage: str,
        architecture: Architecture,
        hyperparameters: training.Hyperparameters,
        relevance: Matrix | None = None,
    ) -> Run:
        """Train until early stopping. `stage` names the run in progress messages and in the checkpoint."""
        config = self.config
        optimizer = "rmsprop" if config.is_paper else "adam"
        network = architecture.build_network(self.layout, np.random.default_rng([self.seed, 0]))
        if relevance is not None:
            network = eqx.tree_at(lambda tree: tree.relevance, network, as_leaf(relevance))
        state = training.initialize_state(network, hyperparameters, optimizer)
        log_likelihood, loss = self.validate(network)
        run = Run(state, network, log_likelihood, np.r_[loss, np.full(config.max_epochs, np.nan)], np.array(0))
        if self._checkpoint:
            run = self._checkpoint.restore_stage(stage, run)
        subject_count = len(self.dataset) / self.data.rows_per_subject
        max_rows = (
            MAX_EPOCH_ROWS if config.is_paper else min(MAX_EPOCH_ROWS, int(EPOCH_ROWS_PER_SUBJECT * subject_count))
        )
        with progress.track_task("Training") as task:
            while not run.should_stop(config):
                epoch = int(run.epoch) + 1
                task.description = f"Training the {stage}, epoch {epoch}"
                rng = np.random.default_rng([self.seed, 1, epoch])
                state = training.run_epoch(
                    run.state,
                    self.dataset,
                    self._baselines,
                    hyperparameters,
                    optimizer,
                    int(config.batch_size),
                    rng,
                    max_rows,
                )
                network = state.network if state.average is None else state.average
                log_likelihood, run.losses[epoch] = self.validate(network)
                run = run._replace(state=state, epoch=np.array(epoch))
                if run.best_epoch == epoch:
                    best_network = jax.device_put(network, may_alias=False)  # the next epoch overwrites `network`
                    run = run._replace(best_network=best_network, log_likelihood=log_likelihood)
                if self._checkpoint:
                    self._checkpoint.save_stage(stage, run)
        if run.has_diverged:
            self.notes.append(_DIVERGED(stage=stage, epoch=int(run.epoch), best_epoch=run.best_epoch))
        return run._replace(best_network=jax.tree.map(np.array, run.best_network))

    def build_model(self, components: Sequence[Component]) -> DeepModel:
        """Assemble the model, and delete the checkpoint."""
        data = self.data
        ensembles = tuple(
            Ensemble(architecture, self.layout, flatten_weights(network), share, epochs)
            for architecture, network, _, epochs, share in components
        )
        if self._checkpoint:
            self._checkpoint.path.unlink(missing_ok=True)
        event = data.y.event[data.weight > 0]
        notes = tuple(self.notes)
        emit_warnings(notes)
        return DeepModel(data.preprocessor, self.timeline, ensembles, data.roles, len(event), int(event.sum()), notes)

    def validate(self, network: Network) -> tuple[Vector, float]:
        """Return each validation row's held-out log-likelihood, and minus their weighted mean."""
        log_likelihood = training.evaluate_held_out(network, self.dataset, self.validation_fold, self._baselines)
        rows = self.validation_fold != PADDING
        return log_likelihood, -float(np.average(log_likelihood[rows], weights=self.data.weight[rows]))

    def _hash_inputs(self) -> str:
        dataset = self.dataset
        digest = hashlib.sha256(repr(replace(self.config, checkpoint=None)).encode())
        features = dataset.features.values if isinstance(dataset.features, LazyFeatures) else dataset.features
        for leaf in jax.tree.leaves([features, dataset.weight, dataset.fold, dataset.codes, dataset.targets]):
            for array in list_arrays(leaf):
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def _assign_folds(data: TrainingData, member_count: int, rng: np.random.Generator) -> Index:
    """Return the member that holds each row out, or PADDING. Folds are stratified by event and follow-up time.

    If a cohort's tuning split has enough cases, only its rows are held out.
    """
    uses_tuning = len(np.unique(data.subject[data.is_tuning & data.y.event])) >= MIN_TUNING_CASES
    rows = np.flatnonzero((data.weight > 0) & (data.is_tuning | (not uses_tuning)))
    subject = np.unique(data.subject[rows], return_inverse=True)[1]
    if (subject_count := int(subject.max()) + 1) < 2:
        raise InputError("Early stopping needs at least two patients or groups, so that one can be held out.")
    fold_count = max(member_count, 1 if uses_tuning else 6, int(subject_count * member_count / MAX_HELD_OUT_SUBJECTS))
    keys = compute_ranks(np.bincount(subject, data.y.time[rows])), np.bincount(subject, data.y.event[rows]) > 0
    subject_fold = assign_group_folds(keys, fold_count, rng, cyclic=subject_count < fold_count)
    fold = np.full(len(data.y), PADDING)
    fold[rows] = np.where(subject_fold < member_count, subject_fold, PADDING)[subject]
    return fold
