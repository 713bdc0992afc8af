"""Choose the number of latent classes by BIC, and compute each row's posterior class probabilities."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from outlast.data.outcome import Outcome
from outlast.inference.parameters import Parameters
from outlast.models.competing_risks.distribution import IncidenceDistribution
from outlast.models.mixture.latent_class_likelihood import (
    BASIS_SIZE,
    LatentClassLikelihood,
    evaluate_basis,
    list_class_steps,
    unpack_classes,
)
from outlast.models.mixture.likelihood import FINE_TOLERANCE, MixtureSolver
from outlast.numerics.arrays import Index, Matrix, Vector

MIN_SPARE_EVENTS = 10  # in a class, beyond one for each of its parameters


class LatentClassDistribution(IncidenceDistribution):
    """The components are the classes."""

    @property
    def component_shares(self) -> Vector:
        return np.exp(unpack_classes(self.parameters)[0])

    def list_component_steps(self) -> list[list[Vector]]:
        return list_class_steps(self.parameters)

    def mix_hazards(self, hazards: Matrix) -> Matrix:
        if len(hazards) == 1 or not hazards.size:
            return hazards[0]
        mixed = -logsumexp(unpack_classes(self.parameters)[0][:, None, None] - hazards, axis=0)
        return np.clip(mixed, hazards.min(axis=0), hazards.max(axis=0))

    def compute_class_probabilities(self, y: Outcome) -> Matrix:
        """Return rows by classes, given the outcome `y`."""
        log_shares, shapes = unpack_classes(self.parameters)
        if len(log_shares) == 1 or not len(y):
            return np.ones((len(y), len(log_shares)))
        events = (y.event if y.cause is None else y.cause) == 1 + np.arange(shapes.shape[1])[:, None]
        log_hazards = self.add_offset(self.eta[0]).reshape(*shapes.shape[:2], -1)
        log_hazards = log_hazards + shapes @ evaluate_basis(y.time, self.parameters.constants)
        log_joint = np.sum(events * log_hazards, axis=1) - self.compute_component_hazards(y.time[:, None])[..., 0]
        return softmax(log_joint.T + log_shares, axis=1)


class Candidate(NamedTuple):
    """The fit of one number of classes. `empty_classes` have too few events to estimate their effects."""

    parameters: Parameters
    log_likelihood: float
    bic: float
    empty_classes: Index


@dataclass(frozen=True)
class ClassSelection:
    """`candidates` are for 1, 2, ... classes, of which BIC favours `best_count`."""

    candidates: list[Candidate]
    best_count: int

    @property
    def statistics(self) -> frozendict[str, float]:
        statistics = {}
        for count, candidate in enumerate(self.candidates, start=1):
            statistics[f"log_likelihood {count}"] = candidate.log_likelihood
            statistics[f"parameters {count}"] = float(len(candidate.parameters.values))
            statistics[f"bic {count}"] = candidate.bic
        return frozendict(statistics)


def select_class_count(
    one_class: LatentClassLikelihood, max_count: int, stops_early: bool, start_count: int, rng: np.random.Generator
) -> ClassSelection:
    """Fit up to `max_count` classes or, if it `stops_early`, until BIC stops falling or the events run out."""
    sample, event_count = one_class.sample, one_class.effective_event_count
    min_events = len(one_class.labels) * (one_class.width + BASIS_SIZE) + 1 + MIN_SPARE_EVENTS
    # The scale of sampling weights and dependence within clusters both overstate the evidence.
    rows_per_cluster = 1.0 if sample.clusters is None else len(sample) / len(np.unique(sample.clusters))
    evidence_scale = one_class.event_weight * rows_per_cluster
    event_weights = one_class.weights * sample.outcome.event / one_class.event_weight
    candidates: list[Candidate] = []
    best_count = 1
    for count in range(1, max_count + 1):
        if stops_early and count > 1 and count * min_events > event_count:
            break
        likelihood = replace(one_class, class_count=count)
        likelihood.check_event_count(likelihood.width)
        if count == 1:
            solver = MixtureSolver(likelihood, None)
            fit = solver.build_fit(solver.minimize(solver.build_start(None), FINE_TOLERANCE))
        else:
            fit = likelihood.maximize_from_random_starts(candidates[0].parameters, start_count, rng)
        parameters, X = fit.parameters, one_class.X
        eta = parameters.compute_predictors(X)[None]
        distribution = LatentClassDistribution(parameters, [X], np.zeros(0), sample.strata, sample.offset, eta)
        empty_classes = np.flatnonzero(
            event_weights @ distribution.compute_class_probabilities(sample.outcome) < min_events
        )
        bic = float(len(parameters.values) * np.log(event_count) - 2 * fit.log_likelihood / evidence_scale)
        candidates.append(Candidate(parameters, fit.log_likelihood, bic, empty_classes))
        if bic < candidates[best_count - 1].bic and not len(empty_classes):
            best_count = count
        elif stops_early and count > 1:
            break
    return ClassSelection(candidates, best_count)
