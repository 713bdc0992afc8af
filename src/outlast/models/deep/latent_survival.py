"""`LatentSurvival`: a deep exponential family of the covariates and the event time."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import jax
import numpy as np
import pandas as pd
from jax import Array

from outlast.io.input_types import TableLike
from outlast.io.notes import NoteTemplate
from outlast.models.deep.batches import Batch
from outlast.models.deep.config import MAX_EPOCH_ROWS, Auto
from outlast.models.deep.devices import jit_in_float32
from outlast.models.deep.estimator import DeepEstimator
from outlast.models.deep.fitting import Component, Trainer
from outlast.models.deep.heads import Baseline
from outlast.models.deep.inputs import TrainingData
from outlast.models.deep.latent import LatentNetwork
from outlast.models.deep.layers import Noise
from outlast.models.deep.trees import index_tree, map_members
from outlast.numerics.arrays import Matrix, Vector

OUTCOME_WEIGHT_FACTORS = (1.0, 10.0)  # candidate multiples of the mean number of observed covariates per row
MIN_TUNING_EVENTS = 500  # with fewer, the smaller weight can win by chance, and it then gives far too flat risks
MIN_OUTCOME_EVENTS = 50  # with fewer, the larger weight overfits
_OUTCOME_WEIGHT = NoteTemplate("outcome_weight", "The outcome counted {weight:.3g} times against the covariates.")
ELBO_DRAWS = 64


@dataclass(repr=False, eq=False)
class LatentSurvival(DeepEstimator):
    """A latent vector z generates the covariates and the event time. Missing covariates are integrated out.

    The predicted curve is the mean of S(t | z) over the variational posterior q(z | x). With `likelihood="weibull"`
    this is the original deep survival analysis.

    Parameters
    ----------
    likelihood : {"categorical", "flow", "weibull", "lognormal", "exponential"}, default="categorical"
        The distribution of the event time given z.
    latent_size : int, default=50
        The size of each latent layer.
    latent_depth : int, default=1
        The number of Gaussian layers in the prior.
    outcome_weight : float or "auto", default="auto"
        The weight of the outcome's log-likelihood relative to the covariates' evidence lower bound. "auto" selects
        one of two values on held-out subjects, or the larger with 50 to 500 events or over 524,288 rows.
    members, dropout, masking, weight_decay, learning_rate, patience : number or "auto", default="auto"
        As in `DeepSurvival`, except that "auto" is 3, 0, 0.05, 0.05, 0.004 and 16, respectively. With
        fewer than 500 events there are 6 members.
    preset, bins, smoothness, flow, base, hidden, batch_size, max_epochs, categorical, checkpoint, random_state
        As in `DeepSurvival`.

    Attributes
    ----------
    horizon_ : float
        The 85th percentile of the training event times. `predict` is minus the restricted mean up to this time.
    last_time_, causes_, columns_used_, n_rows_, n_events_, notes_
        As in `DeepSurvival`.

    References
    ----------
    Miscouridou, Perotte, Elhadad and Ranganath (2018). Deep survival analysis: nonparametrics and missingness.

    Examples
    --------
    >>> import outlast as ol
    >>> study = ol.simulate.cox_study(300, 4)
    >>> model = ol.LatentSurvival(latent_size=8, members=1, max_epochs=5).fit(study.X, study.y)
    >>> model.transform(study.X[:3]).shape
    (3, 8)
    """

    title = "Latent survival model"
    _defaults = frozendict(members=3, learning_rate=4e-3, weight_decay=0.05, dropout=0.0, masking=0.05, patience=16)

    latent_size: int = 50
    _: KW_ONLY
    latent_depth: int = 1
    outcome_weight: float | Auto = "auto"

    def transform(self, X: TableLike) -> Matrix:
        """Return each row's posterior mean of z under the first member. Members' latent spaces are not aligned."""
        ensemble = self.model_.ensembles[0]
        compute_mean = partial(_compute_posterior_mean, ensemble.network)
        return self.model_.map_batches(compute_mean, self._read_covariates(X), (ensemble.architecture.latent_size,))

    def impute(self, X: TableLike) -> Matrix | pd.DataFrame:
        """Replace each missing numeric value by its posterior mean, and each missing category by its posterior mode.

        An array gives an array, and any other input a data frame. A sparse matrix's codes are omitted.
        """
        model = self.model_
        covariates = self._read_covariates(X).to_dense()
        predict = partial(_predict_covariates, model.ensembles[0].network)
        expected = model.map_batches(predict, covariates, (model.preprocessor.layout.rank_start,))
        index = X.index if isinstance(X, pd.DataFrame) else None
        filled = pd.DataFrame(model.preprocessor.fill_missing(covariates.dense_values, expected), index)
        return filled.to_numpy() if isinstance(X, np.ndarray) else filled

    def evidence_bound(self, X: TableLike, y: object) -> Vector:
        """Return each row's evidence lower bound (ELBO) on log p(observed covariates, outcome), averaged over members.

        Numeric covariates enter as z-scores, and event times in units of the median event time.
        """
        model = self.model_
        covariates = self._read_covariates(X)
        targets = model.timeline.build_targets(self._read_outcome(y, covariates.row_count))
        seeds = np.random.default_rng(0).integers(2**32, size=ELBO_DRAWS, dtype=np.uint32)
        estimate = partial(_estimate_elbo, model.ensembles[0].network, model.timeline.baseline, seeds)
        return model.map_batches(estimate, covariates, targets=targets)

    def _choose_defaults(self, data: TrainingData) -> Mapping[str, float]:
        """With six members every row is held out once. Early stopping on half of a small study would be erratic."""
        return {**self._defaults, "members": 6} if data.y.event.sum() < MIN_TUNING_EVENTS else self._defaults

    def _train_components(self, trainer: Trainer) -> list[Component]:
        config, dataset = trainer.config, trainer.dataset
        architecture = trainer.build_architecture()
        outcome_sizes = architecture.hidden[:1]
        if config.is_paper:  # its Weibull scale is linear in z
            outcome_sizes = () if config.likelihood == "weibull" else architecture.hidden
        architecture = replace(
            architecture,
            has_linear_path=False,
            is_calibrated=not config.is_paper,
            latent_size=int(config.latent_size),
            latent_depth=int(config.latent_depth),
            outcome_sizes=outcome_sizes,
        )
        if config.outcome_weight == "auto":
            observed_count = float(np.sum(1 - dataset.estimate_missing_fractions(trainer.layout)))
            observed_count += dataset.entry_count / len(dataset)
            is_small = MIN_OUTCOME_EVENTS <= trainer.data.y.event.sum() < MIN_TUNING_EVENTS and not config.is_paper
            # The smaller weight regularises, which very many rows do not need, and takes several times more epochs.
            factors = OUTCOME_WEIGHT_FACTORS[-1 if is_small or len(dataset) > MAX_EPOCH_ROWS else 0 :]
            weights = [max(observed_count, 1.0) * factor for factor in factors]
        else:
            weights = [config.outcome_weight]
        runs = []
        for number, weight in enumerate(weights, 1):
            hyperparameters = trainer.build_hyperparameters()._replace(covariate_weight=1 / weight)
            runs.append(trainer.train_ensemble(f"latent model {number}", architecture, hyperparameters))
        best = int(np.argmin([run.best_loss for run in runs]))
        trainer.notes.append(_OUTCOME_WEIGHT(weight=weights[best]))
        return [Component.from_run(architecture, runs[best])]


@jit_in_float32
def _compute_posterior_mean(network: LatentNetwork, batch: Batch) -> Array:
    return index_tree(network, 0).compute_posterior(batch)[0]


@jit_in_float32
def _predict_covariates(network: LatentNetwork, batch: Batch) -> Array:
    return map_members(lambda member: member.predict_covariates(batch), network).mean(axis=0)


@jit_in_float32
def _estimate_elbo(network: LatentNetwork, baseline: Baseline, seeds: Array, batch: Batch) -> Array:
    def estimate_for_seed(seed: Array) -> Array:
        return map_members(lambda member: member.estimate_elbo(batch, baseline, Noise(seed)), network)

    return jax.lax.map(estimate_for_seed, seeds).mean(axis=(0, 1))
