"""Sparse designs, the tuning of large studies, and `fit_path`."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import outlast as ol
from outlast.families import LinearFamily, LogisticFamily
from outlast.inference.design import Design
from outlast.inference.lasso import problem as lasso_problem
from outlast.inference.lasso.columns import standardize_columns
from outlast.inference.lasso.coordinate_left_out import CoordinateLeftOut
from outlast.inference.lasso.fitting import fit_lasso
from outlast.inference.lasso.folds import Folds
from outlast.inference.lasso.path_solver import find_start, iterate_path
from outlast.numerics.blocked_columns import BLOCK_ROWS, BlockedColumns
from outlast.numerics.solvers.lasso import ActiveSetModel
from outlast.numerics.solvers.limited_memory import LimitedMemoryModel
from outlast.numerics.sparse_matrix import centre_sparse_columns
from outlast.simulate.studies import cox_outcome


def simulate_codes(row_count, width, codes_per_row=5, seed=0, signal=0.8):
    """Return indicators with Zipf frequencies, and a predictor of the first 20. The second column has counts."""
    rng = np.random.default_rng(seed)
    frequencies = 1 / (np.arange(width) + 10)
    size = row_count * codes_per_row
    cells = rng.integers(0, row_count, size), rng.choice(width, size, p=frequencies / frequencies.sum())
    X = sparse.csr_array((np.ones(size), cells), (row_count, width))
    X.data[X.indices != 1] = 1.0
    return X, X[:, :20] @ (signal * np.resize([1.0, -1.0], 20))


def build_design(X, family):
    centred, _, variance, max_deviation = centre_sparse_columns(sparse.csr_array(X), np.arange(X.shape[0]))
    return Design(family, centred, variance, max_deviation, None, False, X.shape[0], X.shape[0])


def build_problem(design, l1=1.0, l2=0.0):
    scale, penalised = np.sqrt(design.variance), np.ones(design.width, dtype=bool)
    return lasso_problem.LassoProblem(design.family, standardize_columns(design.X, scale), scale, penalised, l1, l2)


def solve_at(problem, alpha):
    return next(iterate_path(problem, find_start(problem), np.array([alpha]), 1e-7))


def build_case(name, eta):
    """Return an estimator class, its options, an outcome and the other arguments of `fit`."""
    rng = np.random.default_rng(1)
    size = len(eta)
    y, latent = cox_outcome(eta, 0.5, rng), eta + rng.logistic(size=size)
    roles = {"strata": rng.integers(0, 3, size), "sample_weight": rng.uniform(0.5, 2, size)}
    return {
        "cox": (ol.Cox, {}, y, {}),
        "cox with roles": (ol.Cox, {"unpenalized": [0, 30]}, y.replace(entry=y.time * rng.random(size) / 2), roles),
        "matched sets": (ol.Cox, {}, y, {"strata": np.arange(size) // 4}),
        "elastic net": (ol.Cox, {"penalty": "elasticnet"}, ol.Outcome(np.ceil(10 * y.time), y.event), {}),
        "fine-gray": (ol.FineGray, {"cause": 1}, ol.Outcome.competing(y.time, y.event * rng.integers(1, 3, size)), {}),
        "parametric": (ol.Parametric, {}, y, {}),
        "logistic": (ol.Logistic, {}, latent > 1, {"cluster": np.arange(size) // 2}),
        "ordinal": (ol.Ordinal, {}, np.digitize(latent, [-1, 1]), {}),
        "linear": (ol.Linear, {}, 100 * latent, {}),
        "poisson": (ol.Poisson, {}, rng.poisson(np.exp(eta / 2)), {"offset": rng.normal(size=size) / 5}),
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        "cox", "cox with roles", "matched sets", "elastic net", "fine-gray", "parametric", "logistic", "ordinal",
        "linear", "poisson",
    ],
)  # fmt: skip
def test_sparse_fit_equals_dense_fit(name, monkeypatch):
    X, eta = simulate_codes(10_000, 250)
    model_type, options, y, roles = build_case(name, eta)
    model = model_type(**{"penalty": "lasso"} | options)
    dense_path = model.fit_path(X.toarray(), y, 3, 0.2, **roles)
    alpha = dense_path.index[-1]
    models = []
    monkeypatch.setattr(
        lasso_problem.LimitedMemoryModel, "update_hessian", record_calls(LimitedMemoryModel.update_hessian, models)
    )
    pd.testing.assert_frame_equal(
        *model.fit_path(X, y, 3, 0.2, **roles).align(dense_path, axis=1, fill_value=0.0),
        atol=0.01 * dense_path.abs().max(axis=None),
    )
    assert models
    model.set_params(alpha=alpha, correction=None)
    expected = model.fit(X.toarray(), y, **roles).coef_
    np.testing.assert_allclose(model.fit(X, y, **roles).coef_, expected, atol=1e-4 * np.abs(expected).max())


def record_calls(function, calls):
    def wrapper(*arguments):
        calls.append(arguments)
        return function(*arguments)

    return wrapper


def test_blocked_products_match_scipy():
    rng = np.random.default_rng(0)
    X = sparse.random_array((2 * BLOCK_ROWS + 7, 12), density=0.01, rng=rng).toarray()
    X[:, :4] = 3.0 * (X[:, :4] > 0)
    X[:, 5] = 0.0
    X[[BLOCK_ROWS - 1, BLOCK_ROWS, -1], 6] = -2.0
    blocked, columns = BlockedColumns(sparse.csc_array(X)), np.array([0, 2, 5, 6, 11])
    coef, weights = rng.normal(size=5), rng.random(len(X))
    X = X[:, columns]
    np.testing.assert_allclose(blocked.matvec(columns, coef), X @ coef, atol=1e-12)
    np.testing.assert_allclose(blocked.matvec(columns, coef, is_squared=True), X**2 @ coef, atol=1e-12)
    np.testing.assert_allclose(blocked.compute_power_sums(columns, weights, 2), [weights @ X, weights @ X**2])


@given(st.integers(0, 10**6), st.integers(2, 12), st.floats(0, 1))
def test_limited_memory_model_is_exact_for_a_diagonal_hessian(seed, width, ridge):
    rng = np.random.default_rng(seed)
    diagonal, direction = rng.uniform(1, 30, width), rng.normal(size=width)
    coef = rng.normal(size=width) * rng.integers(0, 2, width)
    arguments = coef, 20 * rng.normal(size=width), 10.0 * rng.integers(0, 3, width), np.full(width, ridge)
    model = LimitedMemoryModel(diagonal, np.array([direction, diagonal * direction]), np.full(width, np.inf))
    expected = ActiveSetModel(np.diag(diagonal), coef).find_minimum(*arguments)
    np.testing.assert_allclose(model.find_minimum(*arguments), expected, atol=1e-5)


def test_nearly_collinear_sparse_columns_reach_the_dense_minimum():
    rng = np.random.default_rng(0)
    base = simulate_codes(3000, 40)[0].toarray()
    X = np.repeat(base, 3, axis=1) * (1 + 0.03 * rng.normal(size=(3000, 120)))
    design = build_design(X, LinearFamily(X @ rng.normal(size=120) + rng.normal(size=3000)))
    dense = Design(**vars(design) | {"X": design.X.toarray()})
    actual, expected = (solve_at(build_problem(each), 1e-4) for each in (design, dense))
    np.testing.assert_array_equal(actual.columns, expected.columns)
    np.testing.assert_allclose(actual.coef, expected.coef, atol=1e-4)


@pytest.mark.parametrize("l2", [0.0, 1.0])
def test_coordinate_left_out_matches_refits_for_rare_and_duplicate_codes(l2):
    X, eta = simulate_codes(3000, 300, codes_per_row=1)
    X = X[:, X.sum(axis=0) > 0]
    X = sparse.hstack([X, X[:, ::2]])
    y = eta + np.random.default_rng(0).logistic(size=3000) > 2.5
    design = build_design(X, LogisticFamily(y))
    problem = build_problem(design, 1.0, l2)
    point = solve_at(problem, 0.007)
    fitted = problem.compute_predictor(point.columns, point.coef)
    moves = CoordinateLeftOut(problem, design.max_deviation).compute_predictor(point) - fitted
    rows, expected = np.flatnonzero(y)[:40], []
    for row in rows:
        others = np.delete(np.arange(3000), row)
        refit = solve_at(problem.select_rows(others, LogisticFamily(y[others])), 0.007 * 3000 / 2999)
        expected.append((problem.compute_predictor(refit.columns, refit.coef) - fitted)[row])
    assert min(expected) < -1
    assert np.linalg.norm(moves[rows] - expected) < 0.15 * np.linalg.norm(expected)


def test_tuned_sparse_fit_predicts_as_well_as_the_best_alpha_and_stays_sparse():
    X, eta = simulate_codes(60_000, 3000, codes_per_row=10)
    y = cox_outcome(eta, 0.85, 1)
    training, test = slice(20_000), slice(20_000, None)
    model = ol.Cox(penalty="lasso").fit(X[training], y[training])  # compiling allocates too
    tracemalloc.start()
    model.fit(X[training], y[training])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * 8 * 20_000 * 3000
    path = model.path_.reindex(columns=model.summary().index, fill_value=0.0)
    errors = pd.Series([np.std(X[test] @ coef - eta[test]) for coef in path.to_numpy()], path.index)
    assert errors[model.alpha_] < 1.15 * errors.min()


def test_tuning_is_the_same_for_sparse_and_dense_tables_and_any_number_of_workers():
    X, eta = simulate_codes(10_000, 250)
    y = cox_outcome(eta, 0.8, 1)
    model, dense = (ol.Cox(penalty="lasso").fit(table, y) for table in (X, X.toarray()))
    assert model.alpha_ == pytest.approx(dense.alpha_)
    np.testing.assert_allclose(model.predict(X[:200]), dense.predict(X[:200].toarray()), atol=2e-3)
    np.testing.assert_array_equal(ol.Cox(penalty="lasso", n_jobs=1).fit(X, y).coef_, model.coef_)


def test_correlated_rare_codes_are_cross_validated_around_the_approximate_optimum():
    X, _ = simulate_codes(10_000, 600, codes_per_row=2)
    X = sparse.hstack([X, X.multiply(np.random.default_rng(1).random((10_000, 1)) < 0.8)], "csr")
    X = X[:, X.sum(axis=0) > 0]
    rng = np.random.default_rng(2)
    y = X @ rng.normal(0, 0.5, X.shape[1]) + rng.logistic(size=10_000) > 2
    design = build_design(X, LogisticFamily(y))

    def build_family(rows):
        return LogisticFamily(y[rows])

    fit = fit_lasso(design, build_family)
    assert "10-fold cross-validation" in fit.note
    folds = Folds(design, build_problem(design), build_family, 0)
    index = fit.path.alphas.tolist().index(fit.alpha)
    losses = [loss for loss, _ in folds.iterate_scores(fit.path.alphas[index - 4 : index + 5 : 2])]
    assert losses[2] < min(losses) + 0.5


def test_rare_null_codes_of_a_large_study_are_rarely_selected():
    studies = [simulate_codes(10_000, 1000, 3, seed, signal=0.0) for seed in range(4)]
    fits = [ol.Cox(penalty="lasso").fit(X, cox_outcome(eta, 0.95, seed)) for seed, (X, eta) in enumerate(studies)]
    assert sum(fit.coef_.any() for fit in fits) <= 1


@pytest.mark.parametrize("model_type", [ol.Cox, ol.Parametric, ol.Linear])
def test_fit_path_gives_the_path_of_a_tuned_fit_and_leaves_the_estimator_unfitted(model_type):
    study = ol.simulate.cox_study(300, 10)
    y = 50 * np.log(study.y.time) if model_type is ol.Linear else study.y
    expected = model_type(penalty="lasso").fit(study.X, y).path_
    model = model_type(penalty="lasso")
    assert model.fit_path(study.X, y).index[: len(expected)].tolist() == pytest.approx(expected.index.tolist())
    pd.testing.assert_frame_equal(model.fit_path(study.X, y, expected.index[::-1]), expected, rtol=1e-2, atol=1e-3)
    assert not hasattr(model, "model_")


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (ol.Cox(), {}, "needs penalty='lasso'"),
        (ol.CureCox(penalty="lasso"), {}, "not for a mixture"),
        (ol.Cox(penalty="lasso"), {"alphas": 0.1}, "alphas must be"),
        (ol.Cox(penalty="lasso"), {"alphas": [0.1, 0.0]}, "above zero"),
        (ol.Cox(penalty="lasso"), {"min_ratio": 2}, "min_ratio must be"),
        (ol.Cox(penalty="lasso"), {"alphas": [0.1], "min_ratio": 0.1}, "leave it out"),
    ],
)
def test_fit_path_rejects_invalid_arguments(model, arguments, message):
    study = ol.simulate.cox_study(100, 3)
    with pytest.raises(ol.InputError, match=message):
        model.fit_path(study.X, study.y, **arguments)
