"""A sparse design gives the answers of the dense one, and is never made dense whole."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

import outlast as ol
from outlast.data.encoding import sparse_design
from outlast.errors import PrivacyWarning
from outlast.inference.saddlepoint import compute_saddlepoint_p, tabulate_cumulants
from outlast.inference.spike_slab import long_tails
from outlast.numerics.sparse_matrix import SparseMatrix

ROW_COUNT, WIDTH = 510, 36
pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning", "ignore:Concatenating sparse arrays")


def simulate_codes(row_count=ROW_COUNT, width=WIDTH, seed=0):
    """Return codes with a dense first column and an empty last one, and an outcome of every kind."""
    rng = np.random.default_rng(seed)
    X = 1.0 * (rng.random((row_count, width)) < rng.uniform(0.04, 0.15, width))
    X[:, 0], X[:, 1], X[:, -1] = rng.normal(60, 10, row_count), X[:, 1] * rng.poisson(3, row_count), 0.0
    eta = 0.05 * (X[:, 0] - 60) + X[:, 2:6] @ [1.0, -1.0, 0.8, 0.6]
    times, censoring = rng.exponential(np.exp(-eta)), rng.exponential(2, row_count)
    time, event = np.ceil(np.minimum(times, censoring) * 200) / 200, times < censoring
    latent = eta + rng.logistic(size=row_count)
    outcomes = {
        "survival": ol.Outcome(time, event),
        "late entry": ol.Outcome(time, event, entry=time * rng.random(row_count) / 2),
        "competing": ol.Outcome.competing(time, event * rng.choice([1, 1, 2], row_count)),
        "binary": 1 * (latent > 0),
        "ordinal": np.digitize(latent, [-1, 0, 1]),
        "number": latent,
        "count": rng.poisson(np.exp(eta / 2)),
    }
    roles = {
        "strata": rng.integers(3, size=row_count),
        "sample_weight": rng.uniform(0.5, 2, row_count),
        "cluster": rng.integers(row_count // 3, size=row_count),
    }
    return X, outcomes, roles


X, OUTCOMES, ROLES = simulate_codes()


@pytest.fixture
def keep_sparse(monkeypatch):
    """Return a function that makes small designs sparse too. With `is_strict`, a dense copy of one is an error."""

    def enable(is_strict=True):
        monkeypatch.setattr(sparse_design, "MIN_SPARSE_CELLS", 0)
        monkeypatch.setattr(sparse_design, "MIN_SPARSE_WIDTH", 0)
        convert = SparseMatrix.__array__

        def check_conversion(matrix, dtype=None, copy=None):
            assert not (is_strict and matrix.shape[0] == ROW_COUNT and matrix.shape[1] == WIDTH - 1)
            return convert(matrix)

        monkeypatch.setattr(SparseMatrix, "__array__", check_conversion)

    return enable


def assert_same_fit(actual, expected, sparse_table, table, tolerance=1e-4):
    pd.testing.assert_frame_equal(actual.summary(), expected.summary(), rtol=tolerance, atol=tolerance)
    assert actual.overfitting_.method == expected.overfitting_.method
    predict = "predict_proba" if hasattr(actual, "predict_proba") else "predict"
    assert_allclose(getattr(actual, predict)(sparse_table), getattr(expected, predict)(table), atol=10 * tolerance)


CASES = {
    "cox": (ol.Cox, "survival", {}, ()),
    "cox uncorrected": (ol.Cox, "late entry", {"correction": None, "robust": True}, ("strata",)),
    "cox clustered": (ol.Cox, "survival", {}, ("cluster", "sample_weight")),
    "cox periods": (ol.Cox, "survival", {"periods": {"x2": [0.5]}, "penalty": None}, ()),
    "cox ridge": (ol.Cox, "survival", {"penalty": "ridge", "unpenalized": ["x0"]}, ("strata",)),
    "cox clustered ridge": (ol.Cox, "survival", {"penalty": "ridge", "unpenalized": ["x0"]}, ("cluster",)),
    "cox spike-slab": (ol.Cox, "survival", {"penalty": "spike-slab"}, ()),
    "cox weighted spike-slab": (ol.Cox, "survival", {"penalty": "spike-slab"}, ("sample_weight",)),
    "cox lasso": (ol.Cox, "survival", {"penalty": "lasso", "alpha": 0.01}, ("strata",)),
    "cause-specific": (ol.CauseSpecificCox, "competing", {"penalty": None}, ()),
    "fine-gray": (ol.FineGray, "competing", {"cause": 1}, ()),
    "fine-gray strata": (ol.FineGray, "competing", {"cause": 1, "ties": "efron", "penalty": None}, ("strata",)),
    "parametric": (ol.Parametric, "survival", {}, ()),
    "parametric strata": (ol.Parametric, "late entry", {"penalty": None}, ("strata", "cluster")),
    "logistic": (ol.Logistic, "binary", {}, ()),
    "logistic without intercept": (ol.Logistic, "binary", {"formula": "x2 + x3 + x4 - 1"}, ()),
    "ordinal": (ol.Ordinal, "ordinal", {"penalty": None}, ("sample_weight",)),
    "linear": (ol.Linear, "number", {}, ("cluster",)),
    "poisson": (ol.Poisson, "count", {}, ()),
}


@pytest.mark.parametrize("name", CASES)
def test_sparse_fit_equals_dense_fit(name, keep_sparse):
    estimator, outcome, options, role_names = CASES[name]
    roles = {role: ROLES[role] for role in role_names}
    expected = estimator(**options).fit(X, OUTCOMES[outcome], **roles)
    keep_sparse()
    actual = estimator(**options).fit(sparse.csr_array(X), OUTCOMES[outcome], **roles)
    assert_same_fit(actual, expected, sparse.csr_array(X), X)


@pytest.mark.parametrize("options", [{}, {"penalty": "ridge"}], ids=["spike-slab", "ridge"])
def test_wide_sparse_fit_equals_dense_fit(options, keep_sparse):
    table, outcomes, _ = simulate_codes(120, 200)
    expected = ol.Cox(**options).fit(table, outcomes["survival"])
    keep_sparse()
    actual = ol.Cox(**options).fit(sparse.csc_matrix(table), outcomes["survival"])
    assert_same_fit(actual, expected, sparse.coo_array(table), table, 2e-3)


@pytest.mark.parametrize("estimator", [ol.FrailtyCox, ol.CureCox, partial(ol.Cox, ties="exact")])
def test_model_without_a_sparse_solver_takes_a_sparse_table(estimator, keep_sparse):
    table, options = X[:, 1:6], {"correction": None}
    roles = {"cluster": ROLES["cluster"] // 10} if estimator is ol.FrailtyCox else {}
    expected = estimator(**options).fit(table, OUTCOMES["survival"], **roles)
    keep_sparse()
    actual = estimator(**options).fit(sparse.csr_array(table), OUTCOMES["survival"], **roles)
    assert_same_fit(actual, expected, sparse.csr_array(table), table, 1e-2)


def build_mixed_table():
    """Return a data frame with sparse columns, a number with missing values, and a category with a level of 2 rows."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame(X[:, 1:]).add_prefix("code").astype(pd.SparseDtype(float, 0.0))
    site = np.r_[["rare"] * 2, rng.choice(list("abcdefghijkl"), ROW_COUNT - 2)]
    return table.assign(age=X[:, 0], site=site, marker=np.where(rng.random(ROW_COUNT) < 0.7, np.nan, X[:, 0] ** 2))


def densify_frame(table):
    return table.astype({name: float for name in table if name.startswith("code")})


@pytest.mark.parametrize(
    "options",
    [
        {"missing": "indicator"},
        {"missing": "drop", "formula": "site + age + marker + code1 + code2"},
        {"formula": "ns(age, 2) + site + code3 * age + code1 + code2 + log(code0 + 1)"},
    ],
    ids=["indicator", "drop", "formula"],
)
def test_mixed_table_is_fitted_explained_and_saved_as_the_dense_one(options, keep_sparse, monkeypatch, tmp_path):
    table, y = build_mixed_table(), OUTCOMES["survival"]
    dense = densify_frame(table)

    def compute_answers(table):
        model = ol.Cox(penalty=None, **options).fit(table, y)
        rows = table.dropna() if options.get("missing") == "drop" else table
        with warnings.catch_warnings(action="ignore", category=PrivacyWarning):
            model.save(tmp_path / "model.outlast")
        return {
            "summary": model.summary()[["coef", "se"]],
            "private columns": model.model_.columns.small_groups.involved_columns,
            "explanation": model.explain_prediction(rows).to_numpy(float),
            "explained risk": model.explain_prediction(rows).sum(axis=1),
            "table": model.explanation_table(rows),
            "interval": model.predict_survival_interval(rows, [0.3, 1.0]),
            "loaded": ol.load(tmp_path / "model.outlast").predict_survival_function(rows, [0.5]),
            "score residuals": model.residuals(table, y, "score"),
            "schoenfeld residuals": model.residuals(table, y, "schoenfeld"),
            "concordance": model.score(rows, y[rows.index.to_numpy()]),
        }

    expected = compute_answers(dense)
    keep_sparse()
    monkeypatch.setattr(sparse_design, "MAX_DENSITY", 1.0)
    monkeypatch.setattr("outlast.models.regression.explanation.MIN_SPARSE_VARIABLES", 0)
    for name, actual in compute_answers(table).items():
        assert_allclose(np.asarray(actual, float), np.asarray(expected[name], float), atol=2e-4, err_msg=name)


def test_cohort_regression_has_over_200_covariates(tmp_path, monkeypatch):
    ol.simulate.hospital(tmp_path / "records", 1300)
    options = {"outcome": "chd", "lookback": "all", "landmark": "2 years"}
    cohort = ol.ehr.patient_months(ol.ehr.read_meds(tmp_path / "records"), **options)
    fitted, estimator = cohort.for_fitting, ol.Cox(penalty="ridge", alpha=1.0, correction=None)
    expected = clone(estimator).set_params(missing="indicator").fit(fitted.table(), fitted.y)
    monkeypatch.setattr(sparse_design, "MIN_SPARSE_CELLS", 0)
    monkeypatch.setattr(sparse_design, "MAX_DENSITY", 1.0)
    actual = estimator.fit(cohort)
    assert len(actual.columns_used_) > 200
    assert_allclose(actual.coef_, expected.coef_, atol=1e-6)


def test_command_keeps_a_category_with_many_levels_sparse(run_cli, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": rng.integers(100, size=21_000), "age": rng.normal(size=21_000)})
    table = table.assign(days=np.ceil(100 * rng.exponential(np.exp(-table["age"]))), died=1)
    table.to_csv(tmp_path / "table.csv", index=False)
    monkeypatch.setattr("outlast.inference.dataset.centre_design", None)
    command = "fit table.csv --time days --event died --categorical site --correction none --out model.outlast"
    assert run_cli(*command.split()).status == 0
    assert ol.load(tmp_path / "model.outlast").coef_[-1] == pytest.approx(1, abs=0.05)


def test_assumption_tests_and_prediction_notes_equal_the_dense_ones(keep_sparse):
    y, distant = OUTCOMES["survival"], X.copy()
    distant[3, 0] = 500.0
    model = ol.Cox(correction=None).fit(X, y)
    expected = model.test_proportional_hazards(X, y), model.test_linearity(X, y), model.prediction_notes(distant)
    keep_sparse()
    pd.testing.assert_frame_equal(model.test_proportional_hazards(sparse.csr_array(X), y), expected[0])
    pd.testing.assert_frame_equal(model.test_linearity(sparse.csr_array(X), y), expected[1])
    assert model.prediction_notes(sparse.csr_array(distant)) == expected[2]
    assert "extrapolated in row" in expected[2][-1]


def test_large_sparse_table_is_imputed_once_with_a_warning(keep_sparse, monkeypatch):
    table, y = X.copy(), OUTCOMES["survival"]
    table[::7, 0] = table[::11, 1] = np.nan
    keep_sparse()
    monkeypatch.setattr("outlast.inference.dataset.MAX_IMPUTED_SPARSE_CELLS", 0)
    with pytest.warns(ol.errors.OutlastWarning, match="too large for multiple imputation"):
        model = ol.Cox(correction=None).fit(sparse.csr_array(table), y)
    columns = model.model_.columns
    imputed = table - columns.centre
    columns.imputer.impute_in_place(imputed)
    assert_allclose(model.coef_[:-1], ol.Cox(correction=None).fit(imputed[:, :-1], y).coef_, atol=1e-6)
    assert_allclose(model.predict(sparse.csr_array(table)), imputed @ model.coef_, atol=1e-9)


@pytest.mark.parametrize("has_subjects", [False, True])
def test_codes_of_few_subjects_are_private(has_subjects, keep_sparse):
    table, subject = X.copy(), np.arange(ROW_COUNT) // 3
    table[:, 7:10] = 0.0
    table[:4, 7], table[:12, 8], table[4:, 9] = 1.0, 1.0, 1.0
    keep_sparse()
    roles = {"cluster": subject} if has_subjects else {}
    model = ol.Cox(penalty="lasso", alpha=0.02).fit(sparse.csr_array(table), OUTCOMES["survival"], **roles)
    assert model.model_.columns.small_groups.columns.tolist() == ([7, 8, 9] if has_subjects else [7, 9])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_many_rare_codes_get_the_spike_and_slab_prior(is_sparse, keep_sparse, monkeypatch):
    table, y = X.copy(), OUTCOMES["survival"]
    table[:, 20:] *= np.random.default_rng(0).random((ROW_COUNT, WIDTH - 20)) < 0.1
    monkeypatch.setattr("outlast.inference.rare_columns.MAX_RARE_COLUMNS", 10)
    if is_sparse:
        keep_sparse()
    convert = sparse.csr_array if is_sparse else np.asarray
    assert ol.Cox().fit(convert(table), y).penalty_ == "spike-slab"
    assert ol.Cox(correction=None).fit(convert(table), y).penalty_ is None
    assert ol.Cox().fit(convert(X), y).penalty_ is None


def test_binned_entries_give_the_saddlepoint_p_of_the_column():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(3000, 4)) ** 3 * (rng.random((3000, 4)) < [0.003, 0.02, 0.2, 1.0])
    columns -= columns.mean(axis=0)
    columns /= np.linalg.norm(columns, axis=0)
    residuals, score = rng.exponential(size=3000), np.array([4.0, -3.0, 5.0, -4.0])
    cumulants = tabulate_cumulants((residuals - residuals.mean()) / residuals.std())
    values, counts = long_tails._bin_entries(columns)
    expected = compute_saddlepoint_p(columns, score, cumulants)
    assert_allclose(compute_saddlepoint_p(values, score, cumulants, counts), expected, rtol=0.01)


def test_duplicate_entries_are_summed_and_the_table_is_unchanged(keep_sparse):
    matrix, y = sparse.csr_array(X[:, 2:].astype(np.int8)), OUTCOMES["survival"]
    doubled = sparse.csr_array((matrix.data.repeat(2), matrix.indices.repeat(2), 2 * matrix.indptr), matrix.shape)
    expected = ol.Cox(correction=None).fit(2 * X[:, 2:], y).coef_
    keep_sparse()
    assert_allclose(ol.Cox(correction=None).fit(doubled, y).coef_, expected, atol=1e-7)
    assert doubled.nnz == 2 * matrix.nnz


def test_infinite_entry_names_its_column_and_row():
    table = X.copy()
    table[5, 3] = np.inf
    with pytest.raises(ol.InputError, match="'x3' is infinite in row"):
        ol.Cox().fit(sparse.csr_array(table), OUTCOMES["survival"])


def test_evaluation_and_report_take_a_sparse_table(keep_sparse, tmp_path):
    y, estimator = OUTCOMES["survival"], ol.Cox(penalty="ridge", alpha=0.1, correction=None)
    expected = ol.evaluate(estimator.fit(X, y), X, y)
    keep_sparse()
    model = estimator.fit(sparse.csr_array(X), y)
    pd.testing.assert_frame_equal(ol.evaluate(model, sparse.csr_array(X), y), expected, atol=1e-5)
    ol.write_report(model, sparse.csr_array(X), y, tmp_path / "report.html")
    assert "x2" in (tmp_path / "report.html").read_text()
