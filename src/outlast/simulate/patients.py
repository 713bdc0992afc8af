"""Simulated patients, and the true distribution of their coronary heart disease. Times are days since 1970.

The hazard has two parts. One rises exponentially with age, at a level set by fixed traits: a U shape in body mass, a
threshold in blood pressure, an interaction of diabetes with smoking, and a general illness that no record names. The
other follows each episode of chest pain and fades within months. So no row's distribution is a Weibull.
"""

from dataclasses import dataclass

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.special import expit

from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

DAYS_PER_YEAR = 365.25
_ENTRY_RANGE = (12_784, 17_532)  # 2005 to 2018
_STUDY_END = 18_627  # the end of 2020
_AGE_SLOPE = 0.045 / DAYS_PER_YEAR
_EPISODE_RATE = 0.04 / DAYS_PER_YEAR
_EPISODE_RISK = 0.15  # the cumulative hazard that one episode adds
_EPISODE_DECAY_DAYS = 120.0


@dataclass(frozen=True)
class Patients:
    """The latent traits and event times of simulated patients.

    The patient at index i has the subject id i + 1. Episodes of chest pain are sorted by patient.
    """

    male: Mask
    illness: Vector
    body_mass: Vector
    pressure: Vector
    cholesterol: Vector
    diabetic: Mask
    smoker: Mask
    birth: Vector
    entry: Vector
    exit: Vector
    died: Mask
    onset: Vector
    episode_patient: Index
    episode_time: Vector

    @classmethod
    def draw(cls, count: int, rng: np.random.Generator) -> Patients:
        """Sample `count` patients."""
        illness, body_mass, pressure, cholesterol = rng.standard_normal((4, count))
        pressure = 0.3 * body_mass + 0.95 * pressure
        male = rng.random(count) < 0.48
        smoker = rng.random(count) < 0.2
        diabetic = rng.random(count) < expit(-2 + 0.6 * body_mass + 0.5 * illness)
        entry = rng.uniform(*_ENTRY_RANGE, count)
        birth = np.floor(entry - rng.uniform(12, 85, count) * DAYS_PER_YEAR)
        censoring = np.minimum(entry + rng.exponential(16 * DAYS_PER_YEAR, count), _STUDY_END)
        death_hazard = 0.004 / DAYS_PER_YEAR * np.exp(0.08 * ((entry - birth) / DAYS_PER_YEAR - 55) + 0.5 * illness)
        death = entry + _sample_gompertz(death_hazard, 0.08 / DAYS_PER_YEAR, rng)
        end = np.minimum(censoring, death)
        patient = np.repeat(np.arange(count), rng.poisson(_EPISODE_RATE * (end - entry)))
        episode = rng.uniform(entry[patient], end[patient])
        onset = np.empty(count)
        traits = (male, illness, body_mass, pressure, cholesterol, diabetic, smoker)
        patients = cls(*traits, birth, entry, end, death < censoring, onset, patient, episode)

        risk_start = entry - 2 * DAYS_PER_YEAR  # so that some cases are prevalent at entry
        onset[:] = risk_start + _sample_gompertz(
            patients._compute_hazard(np.arange(count), risk_start), _AGE_SLOPE, rng
        )
        quantile = rng.exponential(size=len(patient)) / _EPISODE_RISK
        causes_onset = quantile < 1
        np.minimum.at(
            onset,
            patient[causes_onset],
            episode[causes_onset] - _EPISODE_DECAY_DAYS * np.log1p(-quantile[causes_onset]),
        )
        return patients

    def survival(self, subject_id: ArrayLike, index_time: ArrayLike, months: ArrayLike) -> Matrix:
        """Return the true probability of remaining free of the disease, as a matrix of rows by times.

        It conditions on the latent traits and every past episode, so no model of the records can do better.

        Parameters
        ----------
        subject_id, index_time : array-like
            The columns of `Cohort.rows`.
        months : array-like
            The times since `index_time`: one list for all rows, or one per row.
        """
        patient = np.asarray(subject_id) - 1
        start = np.asarray(index_time, "datetime64[D]").astype(float) + 1  # the end of the row's last day
        horizon = np.asarray(months, float) * DAYS_PER_YEAR / 12
        first, last = (np.searchsorted(self.episode_patient, patient, side) for side in ("left", "right"))
        residual_risk = np.zeros(len(patient))
        for offset in range(int((last - first).max(initial=0))):
            elapsed = start - self.episode_time[np.minimum(first + offset, last - 1)]
            residual_risk += (first + offset < last) * (elapsed > 0) * np.exp(-np.abs(elapsed) / _EPISODE_DECAY_DAYS)
        # Future episodes are a Poisson process, and each causes the disease by a later time with known probability.
        days = np.arange(np.max(horizon, initial=0) + 2)
        future_risk = cumulative_trapezoid(-np.expm1(_EPISODE_RISK * np.expm1(-days / _EPISODE_DECAY_DAYS)), initial=0)
        hazard = self._compute_hazard(patient, start)[:, None] * np.expm1(_AGE_SLOPE * horizon) / _AGE_SLOPE
        hazard -= _EPISODE_RISK * residual_risk[:, None] * np.expm1(-horizon / _EPISODE_DECAY_DAYS)
        return np.exp(-hazard - _EPISODE_RATE * np.interp(horizon, days, future_risk))

    def _compute_hazard(self, patient: Index, time: Vector) -> Vector:
        """Return the hazard per day, excluding episodes."""
        log_ratio = (
            0.35 * self.male[patient]
            + 0.4 * self.illness[patient]
            + 0.15 * self.body_mass[patient] ** 2
            + 0.6 * np.maximum(self.pressure[patient] - 0.3, 0)
            + 0.2 * self.cholesterol[patient]
            + 0.45 * self.diabetic[patient]
            + (0.35 + 0.45 * self.diabetic[patient]) * self.smoker[patient]
        )
        return (
            0.005 / DAYS_PER_YEAR * np.exp(log_ratio + _AGE_SLOPE * (time - self.birth[patient] - 55 * DAYS_PER_YEAR))
        )


def _sample_gompertz(hazard: Vector, growth: float, rng: np.random.Generator) -> Vector:
    return np.log1p(growth * rng.exponential(size=len(hazard)) / hazard) / growth
