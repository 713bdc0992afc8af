"""The exact likelihood, by summing over every state."""

import numpy as np
from scipy.special import logsumexp

from outlast.graphical.parameters import Codes, Parameters, enumerate_states
from outlast.graphical.samples import WeightedSamples
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector


class ExactLikelihood:
    """The fields are centred, so each sufficient statistic is a product of centred letter indicators."""

    dtype = np.float64

    def __init__(self, samples: WeightedSamples) -> None:
        self._samples = samples
        self._states = self._encode_centred(enumerate_states(samples.site_count, samples.letter_count))
        probability = samples.weight / samples.total_weight
        self._observed = self._compute_moments(self._encode_centred(samples.codes), probability)

    def compute_loss(self, point: Parameters, gradient: Parameters) -> float:
        """Return the negative log-likelihood at `point`, and write its gradient into `gradient`."""
        total_weight = self._samples.total_weight
        exponent = linalg.matvec(self._states, point.fields.ravel())
        exponent += np.einsum("ij,ij->i", linalg.matmul(self._states, point.to_matrix()), self._states) / 2
        log_partition = logsumexp(exponent)
        expected = self._compute_moments(self._states, np.exp(exponent - log_partition))
        gradient.fields[:] = total_weight * expected.fields
        gradient.pairs[:] = total_weight * (expected.pairs - self._observed.pairs)
        return float(total_weight * (log_partition - np.sum(point.pairs * self._observed.pairs)))

    def _encode_centred(self, codes: Codes) -> Matrix:
        return np.eye(self._samples.letter_count)[codes].reshape(len(codes), -1) - self._samples.frequencies.ravel()

    def _compute_moments(self, rows: Matrix, probability: Vector) -> Parameters:
        shape = self._samples.frequencies.shape
        first, second = np.triu_indices(shape[0], 1)
        products = linalg.compute_gram(rows, probability).reshape(shape * 2)
        return Parameters(linalg.rmatvec(rows, probability).reshape(shape), products[first, :, second])
