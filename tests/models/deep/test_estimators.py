import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from support import NEW_SUBJECT, assert_close

import outlast as ol
from outlast.models.deep import training
from outlast.simulate import TwoPeakedStudy, cox_outcome, cox_study, informative_gaps

MODELS = [ol.DeepSurvival, ol.LatentSurvival]
FAST_OPTIONS = {"max_epochs": 6, "members": 2}


def simulate_patients(row_count, seed=0):
    """`lab` is a noisy copy of `age`, only the missingness of `test` has an effect, and `noise` has none."""
    rng = np.random.default_rng(seed)
    age, is_ill = rng.standard_normal(row_count), rng.random(row_count) < 0.4
    X = pd.DataFrame({
        "age": 60 + 10 * age,
        "lab": np.where(rng.random(row_count) < 0.3, np.nan, 5 + age + 0.3 * rng.standard_normal(row_count)),
        "test": np.where(is_ill, rng.standard_normal(row_count), np.nan),
        "noise": rng.standard_normal(row_count),
        "stage": np.where(age > 0, "late", "early"),
    })  # fmt: skip
    return X, cox_outcome(age + 1.2 * is_ill, 0.3, rng)


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return request.param(members=2).fit(*simulate_patients(1500))


def test_discrimination_and_calibration(model):
    table = ol.evaluate(model, *simulate_patients(3000, 1), times=[0.4])["value"]
    assert table["concordance"] > 0.73
    assert table[["calibration_slope_0.4", "observed_expected_0.4"]].to_numpy() == pytest.approx(1, abs=0.12)


def test_prediction_does_not_depend_on_batch(model):
    X = simulate_patients(700, 1)[0]
    all_rows = model.predict_survival_function(X, [1, 0.2])
    np.testing.assert_allclose(model.predict_survival_function(X[600:601], [1, 0.2]), all_rows[600:601], atol=1e-6)


def test_curves_quantiles_paths_and_likelihoods_agree(model):
    X = simulate_patients(4, 1)[0]
    times = [0, 0.2, 0.5, 50]
    s = model.predict_survival_function(X, times)
    assert (s[:, 0] == 1).all()
    assert (np.diff(s) < 0).all()
    assert_close(model.predict_survival_function(X, [0.1, 0.5], given=0.2), np.c_[np.ones(4), s[:, 2] / s[:, 1]])
    assert_close(model.predict_survival_path(X[:2], [0, 0.2], [0.2, 0.5]), [s[0, 1], s[0, 1] * s[1, 2] / s[1, 1]])
    assert_close(model.predict_survival_function(X, model.predict_quantile(X, 0.3)).diagonal(), [0.7] * 4, 1e-4)
    y = ol.Outcome([0.1, 0.3, 0.5, 0.5], [1, 1, 0, 0], entry=[0, 0.2, 0, 0.2])
    expected = [1 - s[0, 2], 1 - s[1, 2] / s[1, 1], s[2, 2], s[3, 2] / s[3, 1]]
    assert_close(np.exp(model.log_likelihood(X, y, resolution=0.5)), expected, 1e-4)
    grid = np.linspace(0, model.horizon_, 400)
    assert_close(model.predict(X), -np.trapezoid(model.predict_survival_function(X, grid), grid), 0.01)
    lower, upper = model.predict_survival_interval(X, times)
    assert ((lower <= s) & (s <= upper))[:, :3].all()
    assert (upper > lower)[:, 1].all()


def test_importance_separates_values_from_missingness(model):
    X, y = simulate_patients(1500, 1)
    table = model.permutation_importance(X, y)
    assert table.loc["test", "missingness"] > 0.1 > 10 * abs(table.loc["test", "value"])
    assert table.loc["age", "value"] > 0.05 > 5 * abs(table.loc["noise", "total"])
    effect = model.covariate_effect(X, "test", [np.nan, 0], [0.3])
    assert_close(effect.iloc[1], model.predict_survival_function(X.assign(test=0.0), 0.3).mean(axis=0))
    assert effect.iloc[0, 0] > effect.iloc[1, 0] + 0.2


def test_missing_extreme_and_unseen_values_give_valid_curves(model):
    X = simulate_patients(3, 1)[0]
    X.iloc[0] = np.nan
    X.loc[1, "age"] = 1e9
    X.loc[2, "stage"] = "unseen"
    with pytest.warns(ol.OutlastWarning, match="'stage' has the unknown level 'unseen' in row 3.*treated as missing"):
        s = model.predict_survival_function(X, 0.3)[:, 0]
    assert 0.3 < s[0] < 0.9
    assert 0 <= s[1] < 1
    assert_close(s[2], model.predict_survival_function(X[2:].assign(stage=None), 0.3)[0, 0])


def test_the_latent_model_imputes_and_transforms():
    model = ol.LatentSurvival(members=2, outcome_weight=4.0).fit(*simulate_patients(1500))
    X, y = simulate_patients(500, 1)
    filled = model.impute(X.assign(lab=np.nan, stage=None))
    assert np.std(filled["lab"] - X["lab"]) < 0.45 * X["lab"].std()
    assert (filled["stage"] == X["stage"]).mean() > 0.85
    assert filled["age"].equals(X["age"])
    assert tuple(filled) == tuple(X) == model.columns_used_
    np.testing.assert_array_equal(model.read_values(X)[:, :4], X.iloc[:, :4])
    z = np.c_[model.transform(X), np.ones(500)]
    assert z.shape == (500, 51)
    assert np.std(z @ np.linalg.lstsq(z, X["age"])[0] - X["age"]) < 3
    assert model.evidence_bound(X, y).mean() > model.evidence_bound(X.assign(lab=10 - X["lab"]), y).mean() + 0.5


@pytest.mark.parametrize("estimator_type", MODELS)
@pytest.mark.parametrize("batch_size", [5, 2])
def test_tiny_batches_on_table_a(table_a, estimator_type, batch_size):
    """A last batch of one row, batches with no event, an event at time zero, and an empty column and an outlier."""
    table_a.loc[2, "time"] = 0
    X = table_a[["x", "group"]].assign(empty=np.nan, outlier=[1e9] + [1, 2, 3] * 5)
    fitted = estimator_type(batch_size=batch_size, **FAST_OPTIONS).fit(X, ol.Outcome(table_a.time, table_a.event))
    s = fitted.predict_survival_function(NEW_SUBJECT.assign(empty=np.nan, outlier=2), [5, 8])[0]
    assert 0.95 > s[0] > s[1] > 0.1
    assert_close(fitted.predict(X[15:]), fitted.predict(X)[15:])


@pytest.mark.parametrize("estimator_type", MODELS)
def test_invalid_option_is_named_in_error(table_a, estimator_type):
    for option in ({"likelihood": "gamma"}, {"hidden": 5}, {"members": 0}, {"dropout": 1}, {"bins": 0}):
        with pytest.raises(ol.InputError, match=next(iter(option))):
            estimator_type(**option).fit(table_a[["x"]], ol.Outcome(table_a.time, table_a.event))


def test_a_loss_that_is_not_finite_keeps_the_best_weights():
    X, y = simulate_patients(200)
    with pytest.warns(ol.OutlastWarning, match="not finite.*learning_rate"):
        fitted = ol.DeepSurvival(learning_rate=1e30, **FAST_OPTIONS).fit(X, y)
    assert np.isfinite(fitted.predict(X)).all()


def test_an_interrupted_fit_resumes_to_the_same_result(tmp_path, monkeypatch):
    X, y = simulate_patients(200)
    epochs = []
    run_epoch = training.run_epoch
    estimator = ol.DeepSurvival(checkpoint=tmp_path / "state", **FAST_OPTIONS)

    def run_counted_epoch(*arguments):
        epochs.append(1)
        if len(epochs) == stop:
            raise KeyboardInterrupt
        return run_epoch(*arguments)

    monkeypatch.setattr(training, "run_epoch", run_counted_epoch)
    monkeypatch.setattr("outlast.models.deep.checkpoint.MAX_WRITE_TIME_FRACTION", np.inf)
    stop = 0
    uninterrupted = clone(estimator).fit(X, y).predict(X)
    total = len(epochs)
    stop = total + 9
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, y)
    with pytest.raises(ol.InputError, match="not a checkpoint of these data"):
        estimator.fit(X[1:], y[1:])
    assert (estimator.fit(X, y).predict(X) == uninterrupted).all()
    assert len(epochs) == 2 * total + 1
    assert not list(tmp_path.iterdir())


def test_new_row_count_and_batch_size_do_not_recompile():
    ol.DeepSurvival(bins=8, batch_size=128, **FAST_OPTIONS).fit(*simulate_patients(1200))  # enough events for ramps
    before = training._run_steps._cache_size(), training._evaluate_chunks._cache_size()
    ol.DeepSurvival(bins=8, batch_size=100, **FAST_OPTIONS).fit(*simulate_patients(2100))
    assert (training._run_steps._cache_size(), training._evaluate_chunks._cache_size()) == before


def test_weights_and_groups():
    X, y = simulate_patients(600)
    weight = np.where(y.event, 1.0, 5.0)
    fitted = ol.DeepSurvival(members=2, bins=8).fit(
        X.assign(id=np.arange(600) // 3), y, groups="id", sample_weight=weight
    )
    assert "id" not in fitted.columns_used_
    mean = np.average(fitted.predict_survival_function(X, 0.5)[:, 0], weights=weight)
    assert mean == pytest.approx(ol.KaplanMeier().fit(y, sample_weight=weight).survival(0.5)[0], abs=0.04)


@pytest.mark.parametrize("estimator_type", MODELS)
def test_sparse_codes(estimator_type):
    rng = np.random.default_rng(0)
    codes, lab = rng.random((2500, 300)) < 0.05, rng.standard_normal(2500)
    y = cox_outcome(1.5 * codes[:, :6].sum(axis=1) + 0.3 * lab, 0.3, rng)
    X = sparse.csr_array(np.c_[np.where(lab > 1, np.nan, lab), codes])
    fitted = estimator_type(members=2, max_epochs=15).fit(X[:2000], y[:2000])
    assert fitted.model_.preprocessor.dense_columns.tolist() == [0]
    assert ol.evaluate(fitted, X[2000:], y[2000:]).loc["concordance", "value"] > 0.61  # 0.63 ± 0.01 over seeds
    assert_close(fitted.predict(X[:5].toarray()), fitted.predict(X[:5]))


def test_interval_censoring_and_time_varying_covariates():
    study = cox_study(3000, 2, censoring=0)
    visits = np.floor(study.y.time * 2) / 2
    intervals = ol.Outcome.interval(np.minimum(visits, 3), np.where(visits < 3, visits + 0.5, np.inf))
    fitted = ol.DeepSurvival("weibull", members=2).fit(study.X, intervals)
    truth = np.exp(-np.exp(study.X @ study.coef))
    assert np.abs(fitted.predict_survival_function(study.X, 1)[:, 0] - truth).mean() < 0.02
    assert fitted.score(study.X, intervals) > 0.7
    with pytest.raises(ol.InputError, match="Interval outcomes"):
        ol.KaplanMeier().fit(intervals)

    rng = np.random.default_rng(0)
    switch_time, exponential = rng.uniform(0.05, 2, 3000), rng.exponential(size=3000)
    has_switched = exponential > switch_time
    time = np.r_[np.minimum(exponential, switch_time), (switch_time + (exponential - switch_time) / 3)[has_switched]]
    y = ol.Outcome(
        time,
        np.r_[~has_switched, has_switched[has_switched]],
        entry=np.r_[0 * switch_time, switch_time[has_switched]],
        subject=np.r_[:3000, np.flatnonzero(has_switched)],
    )
    fitted = ol.DeepSurvival(members=2).fit(np.r_[0 * switch_time, has_switched[has_switched]][:, None], y)
    np.testing.assert_allclose(
        fitted.predict_survival_path([[0], [1]], [0, 0.5], [0.5, 1]), np.exp([-0.5, -2]), atol=0.03
    )


@pytest.mark.parametrize(
    ("estimator_type", "likelihood"),
    [
        (ol.LatentSurvival, "weibull"),
        (ol.LatentSurvival, "categorical"),
        (ol.DeepSurvival, "categorical"),
        (ol.DeepSurvival, "flow"),
    ],
)
def test_the_papers_four_models(estimator_type, likelihood):
    options = {"outcome_weight": 5.0} if estimator_type is ol.LatentSurvival else {}
    fitted = estimator_type(likelihood, preset="paper", max_epochs=8, **options).fit(*simulate_patients(3000))
    (architecture,) = (ensemble.architecture for ensemble in fitted.model_.ensembles)
    assert (architecture.members, architecture.hidden) == (1, (50, 50, 50))
    assert (architecture.activation, architecture.bins) == ("relu", 400)
    assert fitted.score(*simulate_patients(1000, 1)) > 0.7


def test_only_a_flexible_head_fits_a_bimodal_distribution():
    train, test = TwoPeakedStudy.draw(15_000), TwoPeakedStudy.draw(10_000, 1)
    fits = (
        ol.DeepSurvival(head, members=2, max_epochs=20).fit(train.X, train.y) for head in ("categorical", "weibull")
    )
    flexible, weibull = (np.mean(test.log_likelihood() - fit.log_likelihood(test.X, test.y)) for fit in fits)
    assert flexible < 0.025 < 0.1 < weibull


def test_masks_beat_imputation_under_informative_missingness():
    (X, y), (new_X, new_y) = informative_gaps(2000), informative_gaps(3000, 1)
    with_masks = ol.DeepSurvival(members=2).fit(X, y).score(new_X, new_y)
    rng = np.random.default_rng(0)

    def impute(table):
        """A constant would itself mark the missing values, so these are drawn from the observed ones."""
        draws = [rng.choice(column[~np.isnan(column)], len(table)) for column in X.T]
        return np.where(np.isnan(table), np.transpose(draws), table)

    assert with_masks > ol.DeepSurvival(members=2).fit(impute(X), y).score(impute(new_X), new_y) + 0.02


def test_brier_score_matches_cox_on_fifty_linear_rows():
    differences = []
    for seed in range(12):
        study = cox_study(2050, 4, random_state=seed)
        fits = (estimator_type().fit(study.X[:50], study.y[:50]) for estimator_type in (ol.DeepSurvival, ol.Cox))
        differences.append(
            np.subtract(
                *(ol.metrics.brier(study.y[50:], fit.predict_survival_function(study.X[50:], 0.5), 0.5) for fit in fits)
            )
        )
    assert np.mean(differences) < 0.003


@pytest.mark.parametrize("scale", ["visits", "many zeros", "age"])
def test_the_mean_curve_matches_kaplan_meier_on_any_time_scale(scale):
    study = cox_study(600, 3)
    time, entry, times = {
        "visits": (np.ceil(2 * study.y.time), None, [1, 2, 3]),
        "many zeros": (np.floor(4 * study.y.time), None, [1, 2, 3]),
        "age": (50 + study.y.time, np.full(600, 50), [50, 50.5, 51]),
    }[scale]
    y = ol.Outcome(time, study.y.event, entry=entry)
    mean = ol.DeepSurvival(members=2).fit(study.X, y).predict_survival_function(study.X, times).mean(axis=0)
    np.testing.assert_allclose(mean, ol.KaplanMeier().fit(y).survival(times), atol=0.03)
