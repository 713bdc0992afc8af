import numpy as np
import pytest

import outlast as ol


def test_the_simulated_truth_is_calibrated():
    truth = ol.simulate.Patients.draw(200_000, np.random.default_rng(0))
    # Patients on the day after an episode, and everyone on one day.
    for patients, day in (
        (truth.episode_patient, np.floor(truth.episode_time)),
        (np.arange(200_000), np.full(200_000, 16_000)),
    ):
        is_at_risk = (truth.entry[patients] < day) & (day + 1 < np.minimum(truth.exit, truth.onset)[patients])
        patients, day = patients[is_at_risk], day[is_at_risk]
        y = ol.Outcome(np.minimum(truth.exit, truth.onset)[patients] - day - 1, (truth.onset < truth.exit)[patients])
        survival = truth.survival(patients + 1, day.astype("datetime64[D]"), y.time[:, None] / 30.4375)
        assert y.event.sum() / -np.log(survival).sum() == pytest.approx(1, abs=0.03)
