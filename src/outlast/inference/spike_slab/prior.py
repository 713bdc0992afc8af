"""The prior on standardised coefficients, and its estimation from the data.

Each coefficient is a normal background plus, with a small probability, a larger effect from one of a few normal slabs.
Every block of columns has its own background variance and slab probabilities. Component 0 is the background alone.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import sum_by_group

SLAB_SDS = (0.12, 0.25, 0.5, 1.0)
SLAB_PRIOR_COUNTS = (0.5, 0.3, 0.15, 0.05)  # effects expected in a block before seeing the data
# A short list of covariates was chosen for plausibility, so it is expected to have more of the larger effects.
SHORT_BLOCK_FACTOR = 5.0
SHORT_BLOCK_RANGE = (20, 200)  # of the block's size, over which that factor falls to 1
EXTRA_SLAB_RATIO = 3.0  # between the standard deviations of further slabs, which very large coefficients need
EXTRA_SLAB_PRIOR_COUNT = 0.02
NULL_PRIOR_SHARE = 0.12  # pseudo-columns without an effect, per column; they keep weak evidence from adding slabs
INITIAL_SIGNAL = 0.5  # the variance of the background's linear predictor
FLAT_VARIANCE = 400.0  # the prior variance of an unpenalised, standardised coefficient

SIGNAL_PRIOR_POWER = 0.15  # twice the power of the signal in its hyperprior, near zero
SIGNAL_PRIOR_SCALE = 4.0  # beyond this variance, the hyperprior has a polynomial tail


@dataclass(frozen=True)
class Prior:
    """`blocks` has a code for each penalised column. `counts` has the expected effects, as blocks by slabs, and
    `prior_counts` those expected before seeing the data.
    """

    blocks: Index
    sizes: Vector
    background: Vector
    slab_variances: Vector
    prior_counts: Matrix
    counts: Matrix

    @classmethod
    def build(cls, blocks: Index, max_coef: float, has_slabs: bool = True) -> Self:
        """Return the starting prior, with slabs wide enough for a standardised coefficient of `max_coef`."""
        sds, counts = (list(SLAB_SDS), list(SLAB_PRIOR_COUNTS)) if has_slabs else ([], [])
        while sds and 2 * sds[-1] < max_coef:
            sds.append(EXTRA_SLAB_RATIO * sds[-1])
            counts.append(EXTRA_SLAB_PRIOR_COUNT)
        sizes = np.maximum(np.bincount(blocks), 1).astype(float)
        background = INITIAL_SIGNAL / len(sizes) / sizes
        factors = np.interp(np.log(sizes), np.log(SHORT_BLOCK_RANGE), (SHORT_BLOCK_FACTOR, 1.0))
        prior_counts = np.array(counts) * np.where(np.arange(len(counts)) > 0, factors[:, None], 1.0)
        initial_counts = prior_counts * (sizes / (sizes + prior_counts.sum(axis=1)))[:, None]
        return cls(blocks, sizes, background, np.square(sds), prior_counts, initial_counts)

    @property
    def variances(self) -> Matrix:
        """The variance of each component, as blocks by components."""
        return self.background[:, None] + np.append(0.0, self.slab_variances)

    @property
    def probabilities(self) -> Matrix:
        shares = self.counts / self.sizes[:, None]
        return np.column_stack([1 - shares.sum(axis=1), shares])

    @property
    def signals(self) -> Vector:
        """The variance of each block's background in the linear predictor."""
        return self.background * self.sizes

    def assign_components(self, effects: Vector) -> Index:
        """Return the narrowest slab that suits each of the standardised `effects`, or component 0 for a zero."""
        slabs = np.minimum(np.searchsorted(self.slab_variances, effects**2), len(self.slab_variances) - 1)
        return np.where(effects == 0, 0, slabs + 1)

    def compute_memberships(self, mean: Vector, variance: Vector) -> Matrix:
        """Return each column's posterior probability of each component, given its cavity's `mean` and `variance`."""
        totals = variance[:, None] + self.variances[self.blocks]
        exponents = mean[:, None] ** 2 / 2 * (1 / totals[:, -1:] - 1 / totals)
        weights = self.probabilities[self.blocks] * np.exp(exponents) / np.sqrt(totals)
        return weights / np.einsum("ij->i", weights)[:, None]

    def compute_moments(self, mean: Vector, variance: Vector, memberships: Matrix) -> tuple[Vector, Vector, Vector]:
        """Return each column's expected squared score and information, and the variance that the slabs add to it.

        A normal prior with that much added variance would shrink the cavity as much as the mixture does.
        """
        precision = 1 / (variance[:, None] + self.variances[self.blocks])
        information = np.einsum("ij,ij->i", memberships, precision)
        squared_score = mean**2 * np.einsum("ij,ij,ij->i", memberships, precision, precision)
        return squared_score, information, np.maximum(1 / information - 1 / precision[:, 0], 0.0)

    def compute_background_step(self, squared_score: Vector, information: Vector, unit: float) -> Vector:
        """Return MacKay's step in each log background variance, from the results of `compute_moments`.

        The hyperprior on a block's signal over `unit` vanishes at zero, where an estimate could otherwise stick.
        """
        observed, expected = (
            self.background * np.bincount(self.blocks, values, len(self.sizes))
            for values in (squared_score, information)
        )
        expected = np.maximum(expected, 0.0) + self.compute_signal_penalty(unit)
        return np.log((observed + SIGNAL_PRIOR_POWER) / expected)

    def compute_signal_penalty(self, unit: float) -> Vector:
        """Return `SIGNAL_PRIOR_POWER` less twice the derivative of the log hyperprior in each block's log signal."""
        signals = self.signals / unit
        return signals / (1 + signals / SIGNAL_PRIOR_SCALE)

    def update(self, background_step: Vector, memberships: Matrix, rate: float) -> Self:
        """Add `background_step` to the log variances, and move the slabs' counts by `rate` times a step of EM."""
        totals = sum_by_group(memberships, self.blocks, len(self.sizes))[:, 1:]
        counts = (totals + self.prior_counts) / (1 + NULL_PRIOR_SHARE + self.prior_counts.sum(axis=1) / self.sizes)[
            :, None
        ]
        background = self.background * np.exp(background_step)
        return replace(self, background=background, counts=self.counts + rate * (counts - self.counts))

    def pool_variances(self, excess: Vector, candidates: Index) -> Vector:
        """Return each column's normal prior variance: the background, plus outside `candidates` the mean `excess`."""
        is_pooled = np.ones(len(self.blocks))
        is_pooled[candidates] = 0.0
        totals, counts = (
            np.bincount(self.blocks, values, len(self.sizes)) for values in (excess * is_pooled, is_pooled)
        )
        return self.background[self.blocks] + is_pooled * (totals / np.maximum(counts, 1))[self.blocks]
