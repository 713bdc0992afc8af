"""The parameters of p(x) = exp(sum of fields[i, x_i] + sum over i < j of J_ij[x_i, x_j]) / Z."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from outlast.numerics.arrays import Index, Matrix, Vector, compiled

MAX_AUTO_EXACT_STATES = 2**16  # up to this count, states are enumerated by default
MAX_EXACT_STATES = 2**20

type Codes = NDArray[np.uint8]  # samples by sites, with letters numbered from 0


@dataclass(frozen=True)
class Parameters:
    """`fields` is sites by letters. `pairs` has the matrix J_ij for each i < j, in the order of np.triu_indices."""

    fields: Matrix
    pairs: Matrix

    @property
    def site_count(self) -> int:
        return len(self.fields)

    @property
    def letter_count(self) -> int:
        return self.fields.shape[1]

    @property
    def state_count(self) -> int:
        return self.letter_count**self.site_count

    def to_tensor(self) -> Matrix:
        """Return the couplings as sites by sites by letters by letters."""
        tensor = np.zeros((self.site_count, self.site_count, *self.pairs.shape[1:]), self.pairs.dtype)
        first, second = np.triu_indices(self.site_count, 1)
        tensor[first, second], tensor[second, first] = self.pairs, self.pairs.transpose(0, 2, 1)
        return tensor

    def to_matrix(self) -> Matrix:
        """Return the couplings as one symmetric matrix, with a row for each letter of each site."""
        return self.to_tensor().transpose(0, 2, 1, 3).reshape(self.fields.size, self.fields.size)

    def compute_exponent(self, codes: Codes) -> Vector:
        """Return each sample's unnormalised log probability."""
        return _compute_exponent(self.fields, self.pairs, codes)

    def enumerate_distribution(self) -> tuple[Codes, Vector, float]:
        """Return every state, its probability, and log Z."""
        states = enumerate_states(self.site_count, self.letter_count)
        exponent = self.compute_exponent(states)
        log_partition = float(logsumexp(exponent))
        return states, np.exp(exponent - log_partition), log_partition

    def to_zero_sum_gauge(self) -> Parameters:
        """Return the same distribution with each site's fields, and each row and column of J_ij, summing to zero."""
        fields = self.fields + self.compute_mean_field(np.full(self.fields.shape, 1 / self.letter_count))
        pairs = self.pairs - self.pairs.mean(axis=1, keepdims=True)
        pairs -= pairs.mean(axis=2, keepdims=True)
        return Parameters(fields - fields.mean(axis=1, keepdims=True), pairs)

    def compute_mean_field(self, frequencies: Matrix) -> Matrix:
        """Return the couplings' mean contribution to each field, if the other sites have these letter `frequencies`."""
        first, second = np.triu_indices(self.site_count, 1)
        frequencies = frequencies.astype(self.pairs.dtype)
        total = np.zeros(self.fields.shape)
        np.add.at(total, first, np.einsum("kab,kb->ka", self.pairs, frequencies[second]))
        np.add.at(total, second, np.einsum("kab,ka->kb", self.pairs, frequencies[first]))
        return total

    def expand_sites(self, sites: Index, all_fields: Matrix) -> Parameters:
        """Embed as the `sites` of a larger model, whose other sites have `all_fields` and no couplings."""
        if len(sites) == len(all_fields):
            return self
        first, second = np.triu_indices(len(all_fields), 1)
        expanded = Parameters(all_fields.copy(), np.zeros((len(first), *self.pairs.shape[1:]), self.pairs.dtype))
        expanded.fields[sites] = self.fields
        expanded.pairs[np.isin(first, sites) & np.isin(second, sites)] = self.pairs
        return expanded


def enumerate_states(site_count: int, letter_count: int) -> Codes:
    return np.ascontiguousarray(np.indices((letter_count,) * site_count, dtype=np.uint8).reshape(site_count, -1).T)


def count_pairs(site_count: int) -> int:
    return site_count * (site_count - 1) // 2


def build_symmetric_matrix(pair_values: Vector, site_count: int) -> Matrix:
    """Arrange a value for each pair i < j as sites by sites, with a zero diagonal."""
    matrix = np.zeros((site_count, site_count))
    matrix[np.triu_indices(site_count, 1)] = pair_values
    return matrix + matrix.T


@compiled
def _compute_exponent(fields: Matrix, pairs: Matrix, codes: Codes) -> Vector:
    total = np.zeros(len(codes))
    by_site = codes.T.copy()
    pair = 0
    for i in range(len(fields)):
        for m in range(len(codes)):
            total[m] += fields[i, by_site[i, m]]
        for j in range(i + 1, len(fields)):
            for m in range(len(codes)):
                total[m] += pairs[pair, by_site[i, m], by_site[j, m]]
            pair += 1
    return total
