"""The likelihoods of logistic and ordinal regression."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from outlast.data.sample import Sample
from outlast.errors import ConvergenceError
from outlast.families import LogisticFamily, OrdinalFamily, links
from outlast.families.no_intercept import NoInterceptLogisticFamily
from outlast.inference.bias.correction import adjust_for_saturation
from outlast.inference.bias.inflation import Bias, NoisyPredictor
from outlast.inference.config import RandomState
from outlast.inference.notes import Wording
from outlast.inference.parameters import Parameters
from outlast.inference.results import CorrectionMethod
from outlast.models.glm.likelihood import GlmLikelihood
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.sparse_matrix import split_long_rows

QUADRATURE_NODES, QUADRATURE_WEIGHTS = hermegauss(15)
# The variance and the excess kurtosis of a predictor, past which its shape matters to the replica theory.
MIN_SHAPED_SIGNAL, MIN_EXCESS_KURTOSIS = 0.5, 0.35
MAX_SIMULATION_ATTEMPTS = 100
CORRECTED = "The coefficients, intervals, p-values and {} are corrected for overfitting by {{method}}."


@dataclass
class ClassLikelihood[F: LogisticFamily | OrdinalFamily](GlmLikelihood[F]):
    """`Parameters.constants` has the class proportions."""

    @property
    def constants(self) -> Vector:
        return self.family.class_proportions

    def estimate_bias(self, method: CorrectionMethod, random_state: RandomState, only_to_predict: bool = False) -> Bias:
        (inflation,) = super().estimate_bias(method, random_state, only_to_predict).inflations
        return Bias((adjust_for_saturation(self.stabilised, inflation),))

    @cached_property
    def dominant_coefficients(self) -> Vector | None:
        """A fit's size depends on the predictor's shape: to the theory, a bimodal one looks far stronger."""
        fit = self.stabilised
        unbiased_squares = fit.coef**2 - fit.inverse_hessian.diagonal()
        clear_squares = fit.coef**2 - 4 * fit.inverse_hessian.diagonal()
        clear = np.flatnonzero(clear_squares > 0)
        X, shares = self.design.X, fit.weight / fit.weight.sum()
        variances, cumulants = np.empty((2, len(clear)))
        for block in split_long_rows(len(clear), len(X)):
            columns = X[:, clear[block]]
            variances[block], cumulants[block] = (linalg.sum_squares(power, shares) for power in (columns, columns**2))
        cumulants -= 3 * variances**2
        cumulants *= np.abs(cumulants) > min(3 * np.sqrt(24 / len(X)), 1.9) * variances**2  # beyond normal data
        signal = max(float(unbiased_squares @ self.covariates.variance), float(unbiased_squares[clear] @ variances))
        if (
            signal < MIN_SHAPED_SIGNAL
            or abs(unbiased_squares[clear] ** 2 @ cumulants) < MIN_EXCESS_KURTOSIS * signal**2
        ):
            return None
        return np.divide(clear_squares, fit.coef, out=np.zeros(self.width), where=clear_squares > 0)

    def compute_attenuation(self) -> float:
        return float(self.stabilised.minimum.point.curvature.sum() / self.family.weight.sum())

    def solve_true_intercepts(self, predictor: NoisyPredictor) -> Vector:
        family, (means, spread) = self.family, predictor.compute_posterior()
        eta = (family.add_offset(means)[:, None] + spread * QUADRATURE_NODES).ravel()
        weights = np.outer(family.weight, QUADRATURE_WEIGHTS).ravel()
        return -family.intercept_sign * links.solve_thresholds(family.link, family.class_proportions, eta, weights)

    def simulate_study(self, truth: Parameters, rng: np.random.Generator) -> Self:
        """Each patient gets a new class, and the classes stay about as common as they were."""
        ordered, probabilities = self._ordered, self._compute_true_probabilities(truth.coef[0])
        sample = ordered.sample
        patients = np.ones(len(sample), np.intp) if sample.frequencies is None else sample.frequencies.astype(np.intp)
        for _ in range(MAX_SIMULATION_ATTEMPTS):
            counts = rng.multinomial(patients, probabilities)
            rows, classes = np.nonzero(counts)
            if classes.min() < classes.max():
                weights = counts[rows, classes] * sample.row_weights[rows] / patients[rows]
                y = np.unique(classes, return_inverse=True)[1]
                return self.with_data(replace(sample.select_rows(rows), y=y, weights=weights), ordered.X[rows])
        raise ConvergenceError("A class is too rare for the bootstrap; merge it with another.")

    @cached_property
    def _ordered(self) -> Self:
        return self.select_rows(self.canonical_order)

    @cached_property
    def _probability_cache(self) -> dict[bytes, Matrix]:
        return {}

    def _compute_true_probabilities(self, coef: Vector) -> Matrix:
        if (key := coef.tobytes()) not in self._probability_cache:
            family = self._ordered.family
            eta = family.add_offset(linalg.matvec(self._ordered.design.X, coef))
            thresholds = links.solve_thresholds(family.link, family.class_proportions, eta, family.weight)
            probabilities = np.maximum(links.compute_class_probabilities(family.link, thresholds, eta), 0)
            self._probability_cache[key] = probabilities / probabilities.sum(axis=1, keepdims=True)
        return self._probability_cache[key]


@dataclass
class LogisticLikelihood(ClassLikelihood[LogisticFamily]):
    wording = Wording(
        premise="log odds that are linear in the covariates",
        event_nouns=("patient in the rarer class", "patients in the rarer class"),
        corrected=CORRECTED.format("intercept"),
        null_prediction="the overall risk",
        fixed_terms="offset",
    )

    def build_family(self, episodes: Sample) -> LogisticFamily:
        family_type = LogisticFamily if self.has_intercept else NoInterceptLogisticFamily
        return family_type(episodes.response, episodes.weights, episodes.offset)


@dataclass
class OrdinalLikelihood(ClassLikelihood[OrdinalFamily]):
    relative_table_cost = 4
    wording = Wording(
        premise="the same effects at every cut between classes",
        event_nouns=("patient outside the commonest class", "patients outside the commonest class"),
        corrected=CORRECTED.format("thresholds"),
        null_prediction="the classes' overall shares",
        fixed_terms="offset",
    )

    link: str

    def build_family(self, episodes: Sample) -> OrdinalFamily:
        classes = episodes.response
        if not np.bincount(classes).all():  # a class that a fold lacks needs no threshold
            classes = np.unique(classes, return_inverse=True)[1]
        return OrdinalFamily(classes, episodes.weights, episodes.offset, self.link)
