"""The selection of a cohort's summaries, and training on rows that are summarised for each batch."""

import numpy as np
import pytest
from scipy import sparse
from synthetic_records import build_cohort_from_table, generate_records

import outlast as ol
from outlast.models.deep import column_selection, fitting


def test_clear_effects_are_selected_and_the_rest_follow_the_order(monkeypatch):
    monkeypatch.setattr(column_selection, "COLUMN_COUNT_RANGE", (6, 6))
    rng = np.random.default_rng(0)
    values = rng.standard_normal((3000, 60))
    values[:, 0] = 1  # constant
    values[:, 51] = values[:, 50] + 0.01 * values[:, 51]  # redundant
    time = rng.exponential(np.exp(-0.5 * values[:, 50] - 0.3 * values[:, 40] ** 2))
    y, rows = ol.Outcome(np.minimum(time, 1), time < 1), np.arange(3000)
    selected = column_selection.select_numbers(sparse.csr_array(values), np.arange(60), y, rows, rows)
    assert selected.tolist() in ([1, 2, 3, 4, 40, 50], [1, 2, 3, 4, 40, 51])


@pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
def test_rows_summarised_by_batch_train_the_same_model(monkeypatch, tmp_path):
    cohort = build_cohort_from_table(generate_records(60))
    estimator = ol.DeepSurvival(members=1, max_epochs=2)
    expected = estimator.fit(cohort).predict(cohort)
    monkeypatch.setattr(fitting, "MAX_STORED_CELLS", 0)
    estimator.set_params(checkpoint=tmp_path / "state").fit(cohort).save(tmp_path / "model")
    np.testing.assert_allclose(ol.load(tmp_path / "model").predict(cohort), expected, rtol=1e-4)
