"""A fitted deep model as plain data, and the distribution that it predicts for each row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from outlast import progress
from outlast.data.roles import ColumnRoles
from outlast.io.notes import Note
from outlast.models.deep.architecture import Ensemble, Network
from outlast.models.deep.batches import Batch, Dataset, split_into_batches
from outlast.models.deep.devices import jit_in_float32
from outlast.models.deep.heads import Baseline, CategoricalHead, Head
from outlast.models.deep.likelihood import Targets, compute_log_terms
from outlast.models.deep.preprocessing import Covariates, LazyFeatures, Preprocessor
from outlast.models.deep.timeline import Timeline
from outlast.models.deep.trees import index_tree, map_members
from outlast.numerics.arrays import Matrix, Vector

# Fixed shapes mean that nothing compiles twice, and that a row's result does not depend on the other rows.
BATCH_ROWS = 256
COHORT_BATCH_ROWS = 2048
BATCH_TIMES = 32
MAX_LOG_TIME = 14.0  # about a million median event times


@dataclass(frozen=True)
class DeepModel:
    """The predicted distribution is a mixture of all members, with each ensemble weighted by its share."""

    preprocessor: Preprocessor
    timeline: Timeline
    ensembles: tuple[Ensemble, ...]
    roles: ColumnRoles
    row_count: int
    event_count: int
    notes: tuple[Note, ...]

    @property
    def member_shares(self) -> Vector:
        counts = [ensemble.architecture.members for ensemble in self.ensembles]
        return np.repeat([ensemble.share for ensemble in self.ensembles], counts) / np.repeat(counts, counts)

    def map_batches(
        self, function: Callable[[Batch], Matrix | Array], X: Covariates, shape: tuple[int, ...] = (),
        targets: Targets | None = None,
    ) -> Matrix:  # fmt: skip
        """Concatenate `function(batch)` over the rows of `X`, less the padding. `shape` is one row's result's."""
        result = np.empty((X.row_count, *shape))
        for rows, batch in self.iterate_batches(X, targets):
            result[rows] = np.asarray(function(batch))[: rows.stop - rows.start]
        return result

    def iterate_member_log_survival(
        self, X: Covariates, times: Vector | Matrix, cause: int | None = None
    ) -> Iterator[tuple[slice, Matrix]]:
        """Yield each batch's rows, and members by rows by times. `times` is a vector, or has a row for each row of X.

        With a zero-based `cause`, survival means not having had that cause.
        """
        scaled = self.timeline.scale_times(times).astype(np.float32)
        time_count = scaled.shape[-1]
        step = BATCH_TIMES if scaled.ndim == 1 else 1
        time_padding = (0, -time_count % step if time_count else step)
        for rows, batch in self.iterate_batches(X):
            row_count = rows.stop - rows.start
            if scaled.ndim == 1:
                padded = np.pad(scaled, time_padding)
            else:
                padded = np.pad(scaled[rows], ((0, len(batch.weight) - row_count), time_padding))
            evaluate = self._bind_batch(batch, cause)
            chunks = [evaluate(padded[..., start : start + step]) for start in range(0, padded.shape[-1], step)]
            yield rows, np.concatenate(chunks, axis=-1)[:, :row_count, :time_count].astype(float)

    def compute_log_survival(self, X: Covariates, times: Vector | Matrix, cause: int | None = None) -> Matrix:
        result = np.empty((X.row_count, times.shape[-1]))
        for rows, members in self.iterate_member_log_survival(X, times, cause):
            result[rows] = self.average_members(members)
        return result

    def compute_quantile(self, X: Covariates, q: float) -> Vector:
        """Bisect in log time. The result is infinite if it exceeds MAX_LOG_TIME."""

        def solve_batch(batch: Batch) -> Vector:
            evaluate = self._bind_batch(batch)
            low, high = np.full(len(batch.weight), -30.0), np.full(len(batch.weight), MAX_LOG_TIME)
            for _ in range(26):
                middle = (low + high) / 2
                members = evaluate(np.exp(middle)[:, None].astype(np.float32)).astype(float)
                is_early = self.average_members(members)[:, 0] > np.log1p(-q)
                low, high = np.where(is_early, middle, low), np.where(is_early, high, middle)
            return np.where(high == MAX_LOG_TIME, np.inf, self.timeline.origin + self.timeline.unit * np.exp(high))

        return self.map_batches(solve_batch, X)

    def compute_log_likelihood(self, X: Covariates, targets: Targets) -> Vector:
        def evaluate_batch(batch: Batch) -> Vector:
            terms = [_compute_log_terms(ensemble.network, batch, self.timeline.baseline) for ensemble in self.ensembles]
            outcome, entry = logsumexp(np.concatenate(terms).astype(float), 0, self.member_shares[:, None, None])
            return outcome - entry

        return self.map_batches(evaluate_batch, X, targets=targets)

    def average_members(self, log_values: Matrix) -> Matrix:
        """Return the log of the weighted mean over members. It is exactly zero where all of `log_values` are."""
        maximum = log_values.max(axis=0)
        deviation = np.einsum("m,m...->...", self.member_shares, np.expm1(log_values - maximum))
        return maximum + np.log1p(np.maximum(deviation, -1 + 1e-12))

    def iterate_batches(self, X: Covariates, targets: Targets | None = None) -> Iterator[tuple[slice, Batch]]:
        dataset = Dataset(self.preprocessor.build_features(X.values), X.codes, targets)
        size = COHORT_BATCH_ROWS if isinstance(dataset.features, LazyFeatures) else BATCH_ROWS
        for index in progress.track_items(split_into_batches(np.arange(len(dataset)), size, size), "Predicting"):
            yield slice(index[0], index.max() + 1), index_tree(dataset.build_batches(index[None]), 0)

    def _bind_batch(self, batch: Batch, cause: int | None = None) -> Callable[[Matrix], Matrix]:
        """Run the networks once, and return a function from times to log survival, as members by rows by times."""
        baseline = self.timeline.baseline
        networks = [ensemble.network for ensemble in self.ensembles]
        outputs = [(network.head, _compute_parameters(network, batch, baseline)) for network in networks]
        return lambda times: np.concatenate(
            [compute_member_log_survival(*pair, times, baseline, cause) for pair in outputs]
        )


@jit_in_float32
def _compute_parameters(network: Network, batch: Batch, baseline: Baseline) -> Array:
    return map_members(lambda member: member.compute_parameters(batch, baseline), network)


@jit_in_float32
def compute_member_log_survival(
    heads: Head, draws: Array, times: Array, baseline: Baseline, cause: Array | None
) -> Array:
    def evaluate_point(head: Head, parameters: Array, time: Array) -> Array:
        log_survival = head.compute_log_survival(parameters, time, baseline)
        if cause is None or not isinstance(head, CategoricalHead):
            return log_survival
        probability = head.compute_cause_probability(parameters, cause, jnp.zeros(()), time, baseline)
        return jnp.log1p(jnp.maximum(probability * jnp.expm1(log_survival), -1 + 1e-7))

    over_times = jax.vmap(evaluate_point, (None, None, 0))
    over_rows = jax.vmap(over_times, (None, 0, 0 if times.ndim == 2 else None))
    over_draws = jax.vmap(over_rows, (None, 0, None))
    return jax.vmap(lambda head, parameters: _average_draws(over_draws(head, parameters, times)))(heads, draws)


@jit_in_float32
def _compute_log_terms(network: Network, batch: Batch, baseline: Baseline) -> Array:
    def evaluate_member(member: Network) -> Array:
        terms = compute_log_terms(member.head, member.compute_parameters(batch, baseline), batch.targets, baseline)
        return jnp.stack([_average_draws(term) for term in terms])

    return map_members(evaluate_member, network)


def _average_draws(log_values: Array) -> Array:
    """Average probabilities, not hazards or parameters, over the first axis."""
    maximum = log_values.max(axis=0)
    return maximum if len(log_values) == 1 else maximum + jnp.log1p(jnp.expm1(log_values - maximum).mean(axis=0))
