import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import evaluate_in_r, get_data_file

import outlast as ol
from outlast.data.risk_sets import RiskSets
from outlast.families import CoxFamily, LinearFamily, LogisticFamily, OrdinalFamily
from outlast.inference.config import AlphaGrid
from outlast.inference.design import Design
from outlast.inference.lasso.fitting import compute_lasso_path, fit_lasso
from outlast.numerics.solvers.lasso import ActiveSetModel, CoordinateDescentModel
from outlast.simulate.studies import cox_outcome

FAMILY_NAMES = ("cox", "logistic", "linear", "ordinal")


def build_study(
    family_name, row_count=100, width=20, seed=0, X=None, weighted=False, groups=None, signal=0.7, efron=False
):
    """Simulate correlated columns on different scales, of which the first four have effects."""
    rng = np.random.default_rng(seed)
    if X is None:
        X = (rng.normal(size=(row_count, width)) + 0.5 * rng.normal(size=(row_count, 1))) * rng.uniform(0.7, 3, width)
    row_count = len(X)
    true_predictor = signal * ((X - X.mean(0)) / X.std(0))[:, :4] @ [1, -1, 1, -1]
    weight = rng.integers(1, 4, row_count) * 1.0 if weighted else np.ones(row_count)
    offset = rng.normal(size=row_count) / 3 * weighted
    survival = cox_outcome(true_predictor, 0.3, rng)
    latent = true_predictor + rng.logistic(size=row_count)
    y = {"cox": survival.time, "logistic": latent > 0, "linear": 3 * latent, "ordinal": np.digitize(latent, [-1, 1])}[
        family_name
    ]
    if family_name == "linear":
        y, offset = np.array([y, offset]) / np.sqrt(np.cov(y - offset, aweights=weight, ddof=0))

    def build_family(rows):
        if family_name == "cox":
            return CoxFamily(RiskSets(survival[rows], None, weight[rows]), efron, offset[rows])
        model_type = {"logistic": LogisticFamily, "linear": LinearFamily, "ordinal": OrdinalFamily}[family_name]
        return model_type(y[rows], weight[rows], offset[rows])

    family = build_family(np.arange(row_count))
    centred = np.ascontiguousarray(family.centre_columns(X, weight))
    variance = weight @ centred**2 / weight.sum()
    design = Design(family, centred, variance, np.abs(centred).max(0), groups, False, row_count, weight.sum())
    table = pd.DataFrame(np.column_stack([y, survival.event, weight, offset, X]))
    return SimpleNamespace(design=design, build_family=build_family, table=table, true_predictor=true_predictor)


def compute_max_violation(design, coef, alpha, l1_ratio=1.0):
    """Return the largest violation of the optimality conditions, relative to `alpha`."""
    scale = np.sqrt(design.variance)
    slope = design.X.T @ design.family.evaluate(design.X @ coef).gradient / scale / design.family.weight.sum() / alpha
    slope += (1 - l1_ratio) * coef * scale
    return np.where(coef == 0, np.abs(slope) - l1_ratio, np.abs(slope + l1_ratio * np.sign(coef))).max()


@pytest.mark.parametrize("family_name", FAMILY_NAMES[:3])
@pytest.mark.parametrize(
    ("row_count", "width", "l1_ratio", "has_options"), [(60, 150, 1.0, False), (150, 30, 0.5, True)]
)
def test_path_and_alphas_match_glmnet(family_name, row_count, width, l1_ratio, has_options, tmp_path):
    """With `has_options` there are weights, an offset and two unpenalised columns."""
    study = build_study(family_name, row_count, width, weighted=has_options)
    unpenalised = np.isin(np.arange(width), [0, 7]) & has_options
    path = compute_lasso_path(study.design, l1_ratio, unpenalised=unpenalised)
    study.table.to_csv(tmp_path / "d.csv", index=False)
    y = "Surv(d[[1]], d[[2]])" if family_name == "cox" else "d[[1]]"
    family = {"cox": "cox", "logistic": "binomial", "linear": "gaussian"}[family_name]
    setup = f"""suppressMessages(library(glmnet)); glmnet.control(fdev = 0, devmax = 1, mxitnr = 1000, epsnr = 1e-10)
        fit <- glmnet(as.matrix(d[-(1:4)]), {y}, "{family}", d[[3]], d[[4]],
        {l1_ratio}, penalty.factor = c({", ".join(map(str, 1 - unpenalised))}), thresh = 1e-14, maxit = 1e8,
        nlambda = 60, lambda.min.ratio = {0.01 if row_count < width else 1e-4} ^ (59 / 99))"""
    expected = evaluate_in_r(tmp_path / "d.csv", setup, alphas="fit$lambda", coefs="t(as.matrix(fit$beta))")
    alpha_count = len(expected["alphas"])  # further down, glmnet needs minutes to be this exact
    assert alpha_count == 60
    np.testing.assert_allclose(path.alphas[:alpha_count], expected["alphas"], rtol=1e-5)
    np.testing.assert_allclose(
        path.to_dense(width)[:alpha_count], expected["coefs"].reshape(alpha_count, width), atol=1e-3
    )


def test_two_ordered_classes_with_the_logit_link_give_the_logistic_path():
    logistic = build_study("logistic", 80, 120).design
    ordinal = Design(**vars(logistic) | {"family": OrdinalFamily(logistic.family.y, link="logit")})
    np.testing.assert_allclose(
        compute_lasso_path(ordinal).to_dense(120), compute_lasso_path(logistic).to_dense(120), atol=1e-3
    )


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
@pytest.mark.parametrize("l1_ratio", [1.0, 0.4, 0.03])
def test_every_fit_of_a_wide_path_is_a_minimum(family_name, l1_ratio):
    """At 0.03 the fit has many more columns than rows, and no Hessian is stored."""
    design = build_study(family_name, 30, 300, efron=True).design
    alphas = np.geomspace(0.3, 0.02, 12) / l1_ratio
    path = compute_lasso_path(design, l1_ratio, AlphaGrid(values=alphas), tolerance=1e-6)
    assert (
        max(compute_max_violation(design, *fit, l1_ratio) for fit in zip(path.to_dense(300), alphas, strict=True))
        < 1e-4
    )


def test_path_is_optimal_with_duplicate_genotype_columns():
    X = pd.read_csv(get_data_file("mice/mice_snps.csv.gz"), nrows=100).to_numpy(float)[:, :1500]
    design = build_study("cox", X=X[:, X.std(0) > 0]).design
    assert np.unique(design.X, axis=1).shape[1] < 0.9 * design.width
    path = compute_lasso_path(design, tolerance=1e-6)
    assert (
        max(compute_max_violation(design, *fit) for fit in zip(path.to_dense(design.width), path.alphas, strict=True))
        < 1e-3
    )


@given(st.integers(0, 10**6), st.integers(2, 12), st.floats(0, 1))
def test_both_models_find_the_same_minimum(seed, width, ridge):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(width, 30))
    coef = rng.normal(size=width) * rng.integers(0, 2, width)
    problem = coef, 20 * rng.normal(size=width), 10.0 * rng.integers(0, 3, width), np.full(width, ridge)
    exact = ActiveSetModel(factor @ factor.T, coef).find_minimum(*problem)
    np.testing.assert_allclose(
        CoordinateDescentModel(factor, 1e-9).find_minimum(*problem),
        exact,
        atol=0.03 * np.abs(exact - coef).max() + 1e-9,
    )


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_one_step_approximates_leave_one_out_refits(family_name):
    study = build_study(family_name, 400, 12)
    fit = fit_lasso(study.design, None, alpha=0.03)
    assert compute_max_violation(study.design, fit.coef, fit.alpha) < 1e-6
    moves = []
    for row in range(20):
        other_rows = np.delete(np.arange(400), row)
        design = Design(
            **vars(study.design) | {"family": study.build_family(other_rows), "X": study.design.X[other_rows]}
        )
        coef = compute_lasso_path(design, grid=AlphaGrid(values=[fit.alpha * 400 / 399])).to_dense(12)[0]
        moves.append(study.design.X[row] @ (coef - fit.coef))
    assert np.std((fit.left_out - fit.fitted)[:20] - moves) < 0.25 * np.std(moves)


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_tuning_finds_the_signal_without_refitting(family_name):
    study = build_study(family_name, 400, 500)
    fit = fit_lasso(study.design, None)
    assert "approximate leave-one-out" in fit.note
    assert list(np.sign(fit.coef[:4])) == [1, -1, 1, -1]
    errors = [1 - np.corrcoef(study.design.X @ coef, study.true_predictor)[0, 1] for coef in fit.path.to_dense(500)[1:]]
    assert 1 - np.corrcoef(fit.fitted, study.true_predictor)[0, 1] < min(errors) + 0.1


def test_rare_covariates_are_cross_validated():
    study = build_study("cox", X=1.0 * (np.random.default_rng(0).random((400, 100)) < 0.05))
    fit = fit_lasso(study.design, study.build_family)
    assert "10-fold cross-validation" in fit.note
    assert list(np.sign(fit.coef[:4])) == [1, -1, 1, -1]


def test_null_covariates_are_rarely_selected():
    studies = [build_study("logistic", 80, 200, seed, signal=0.0) for seed in range(20)]
    assert sum(fit_lasso(study.design, study.build_family).coef.any() for study in studies) <= 4


def test_copies_of_a_patient_are_left_out_together():
    """Left out one at a time, each row would be predicted from its copies, and the fit would select noise."""
    original = build_study("linear", 60, 100, signal=0.0)
    sources = np.repeat(np.arange(60), 3)
    repeated = Design(
        **vars(original.design)
        | {"family": original.build_family(sources), "X": original.design.X[sources], "groups": sources}
    )
    fit = fit_lasso(repeated, lambda rows: original.build_family(sources[rows]))
    assert "no detectable signal" in fit.note
    repeated.groups = None
    assert np.count_nonzero(fit_lasso(repeated, lambda rows: original.build_family(sources[rows])).coef) > 40


def test_a_penalty_too_strong_for_any_column_leaves_the_unpenalised_fit():
    study = build_study("cox", efron=True)
    fit = fit_lasso(study.design, study.build_family, alpha=5.0, unpenalised=np.arange(20) < 2)
    y = ol.Outcome(study.table[0], study.table[1])
    expected = ol.Cox(correction=None).fit(study.design.X[:, :2], y).coef_
    np.testing.assert_allclose(fit.coef, np.r_[expected, np.zeros(18)], atol=1e-6)


def test_wide_fit_allocates_no_square_matrix():
    study = build_study("cox", 200, 20_000)
    fit_lasso(study.design, study.build_family)  # compiling allocates too
    tracemalloc.start()
    fit_lasso(study.design, study.build_family)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * study.design.X.nbytes  # one of 20,000 by 20,000 would be 100 times its size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1_ratio": 0}, "penalty='ridge'"),
        ({"l1_ratio": "half"}, "l1_ratio must be"),
        ({"alpha": 0.0}, "positive"),
        ({"unpenalised": np.ones(20, dtype=bool)}, "nothing to select"),
    ],
)
def test_invalid_options_raise_input_errors(options, message):
    with pytest.raises(ol.InputError, match=message):
        fit_lasso(build_study("cox").design, None, **options)


def test_an_unpenalised_column_that_separates_the_classes_is_refused():
    design = build_study("logistic").design
    design.X[:, 0] = design.family.y - 0.5
    with pytest.raises(ol.ConvergenceError, match="unpenalised"):
        fit_lasso(design, None, unpenalised=np.arange(20) == 0)


@pytest.mark.parametrize(("family_name", "family"), [("cox", "cox"), ("logistic", "binomial"), ("linear", "gaussian")])
def test_an_estimators_alpha_is_glmnets_lambda(family_name, family, tmp_path):
    table = build_study(family_name, 60, 100).table
    table.to_csv(tmp_path / "d.csv", index=False)
    X = table.iloc[:, 4:].to_numpy()
    y = ol.Outcome(table[0], table[1]) if family_name == "cox" else table[0]
    model_type = {"cox": ol.Cox, "logistic": ol.Logistic, "linear": ol.Linear}[family_name]
    model = model_type(penalty="elasticnet", l1_ratio=0.7, alpha=0.1).fit(X, y)
    setup = f"""suppressMessages(library(glmnet)); y <- {"Surv(d[[1]], d[[2]])" if family_name == "cox" else "d[[1]]"}
        fit <- glmnet(as.matrix(d[-(1:4)]), y, "{family}", alpha = 0.7, lambda = 0.1, thresh = 1e-18)"""
    np.testing.assert_allclose(
        model.coef_, evaluate_in_r(tmp_path / "d.csv", setup, coef="fit$beta[, 1]")["coef"], atol=1e-5
    )
    assert model.summary()["p"].isna().all()
    assert model.path_.index[-1] == pytest.approx(0.1)


def test_a_single_case_cannot_be_cross_validated():
    with pytest.raises(ol.InputError, match="one patient or cluster"):
        ol.Logistic(penalty="lasso").fit(build_study("logistic").design.X, np.arange(100) == 0)
