"""The default fit is no worse than maximum likelihood on ordinary studies. The long runs are in `benchmarks`."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import t as student_t
from support import assert_close, build_table_b, get_data_file

import outlast as ol
from benchmarks import design_validity, real_data, regression_validity, validity
from outlast.simulate import cox_outcome, cox_study

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")


def read_rotterdam():
    """Return the baseline covariates, the times cut at one year, and the deaths by then."""
    table = pd.read_csv(get_data_file("r_survival/rotterdam.csv"))
    died = (table["death"] == 1) & (table["dtime"] <= 365)
    return table.drop(columns=["pid", "rtime", "recur", "dtime", "death"]), table["dtime"].clip(upper=365), died


def fit_by_name(name, X, time, event, **options):
    if name == "Logistic":
        return ol.Logistic(**options).fit(X, event)
    y = ol.Outcome.competing(time, 1 * event) if name == "FineGray" else ol.Outcome(time, event)
    return getattr(ol, name)(**options).fit(X, y)


def compute_mean_metrics(design, family, study_count):
    studies = [design_validity.run_study(design, family, index, 7)[0] for index in range(study_count)]
    return pd.DataFrame(studies).mean()


def test_skewed_covariate_is_not_attenuated():
    model = fit_by_name("Cox", *read_rotterdam())
    row = model.summary().loc["pgr"]
    assert_close(row[["coef_uncorrected", "se_uncorrected"]], [-0.00585, 0.00245], 2e-3)
    assert_close(row["coef"], row["coef_uncorrected"] / model.overfitting_.kappa, 1e-9)
    assert row["coef"] == pytest.approx(-0.0057, rel=0.08)
    assert row["se"] == pytest.approx(0.00245, rel=0.1)
    assert f"divided by kappa = {model.overfitting_.kappa:.3f}" in model.notes_[0]


@pytest.mark.parametrize("name", real_data.MODELS)
def test_level_without_events_does_not_change_other_coefficients(name):
    X, time, died = read_rotterdam()
    X["rare"] = ~died & (np.arange(len(X)) % 20 == 0)
    model = fit_by_name(name, X, time, died)
    summary = model.summary()
    assert np.isinf(summary.loc["rare", "coef_uncorrected"])
    assert np.isfinite(summary.loc["rare", ["coef", "se", "p"]]).all()
    assert summary.loc["rare", "se"] > 0.5
    others = summary.drop(["rare", "intercept"], errors="ignore")
    differences = (others["coef"] - others["coef_uncorrected"] / model.overfitting_.kappa) / others["se_uncorrected"]
    assert differences.abs().max() < 0.1


@pytest.mark.parametrize("name", real_data.MODELS)
def test_coefficients_on_real_data_equal_mle_over_kappa(name):
    get_data_file("r_survival/rotterdam.csv")
    results = real_data.compare_all_fits(name, "rotterdam, death|veteran|pbc, complete|cgd$|kidney|follic")
    assert len(results) >= 6
    _, coef_difference, se_difference = np.max(list(results.values()), axis=0)
    assert coef_difference < real_data.MAX_COEF_DIFFERENCE
    assert se_difference < real_data.MAX_SE_DIFFERENCE


@pytest.mark.parametrize(
    ("design", "family", "tolerance"),
    [
        ("skewed biomarker, 30 events", "Cox", 0.15),
        ("skewed biomarker, 30 events", "Fine-Gray", 0.15),
        ("log-normal, negative effects", "Weibull", 0.05),
        ("case-cohort", "Cox", 0.1),
        ("case-cohort", "Weibull", 0.1),
        ("case-cohort", "Logistic", 0.1),
        ("signal 25", "Cox", 0.02),
        ("signal 25", "Logistic", 0.08),
        ("dependent clusters", "Cox", 0.045),
    ],
)
def test_effects_are_unbiased_and_covered(design, family, tolerance):
    """Each tolerance is about two and a half Monte Carlo errors."""
    metrics = compute_mean_metrics(design, family, 40)
    assert metrics["slope"] == pytest.approx(1, abs=tolerance)
    assert metrics["coverage"] > 0.9


def test_large_effects_with_few_carriers_are_unbiased():
    studies = [validity.run_study("rare binary, N = 300, p = 10", index, 7)[0][0] for index in range(80)]
    metrics = pd.DataFrame(studies).mean()
    assert metrics["slope"] == pytest.approx(1, abs=0.05)
    assert metrics["coverage"] > 0.92


def test_separable_ordered_classes_cover_their_largest_effects():
    studies = [regression_validity.run_study("ordinal, separable, signal 5", index)[0] for index in range(25)]
    assert pd.DataFrame(studies)["coverage, 3 largest"].mean() > 0.87


@pytest.mark.parametrize("roles", [{}, {"cluster": np.arange(15)}])
def test_row_in_no_risk_set_has_no_effect(roles):
    table = build_table_b()
    extended = pd.concat([table, pd.DataFrame({"time": [1.0], "event": [0], "age": [999]})], ignore_index=True)
    summaries, curves = [], []
    for rows in (table, extended):
        row_roles = {name: values[: len(rows)] for name, values in roles.items()}
        model = ol.Cox().fit(rows[["age"]], ol.Outcome(rows["time"], rows["event"]), **row_roles)
        summaries.append(model.summary())
        curves.append(model.predict_survival_function(table, 20))
    assert_close(summaries[1], summaries[0].to_numpy(), 1e-4)
    assert_close(curves[1], curves[0], 1e-4)
    if not roles:
        assert summaries[0].loc["age", "p"] == pytest.approx(0.073, abs=0.012)


@pytest.mark.parametrize("formula", ["treat", "treat + inherit + steroids"])
def test_robust_errors_of_recurrent_events_are_independent_of_seed(formula):
    table = pd.read_csv(get_data_file("r_survival/cgd.csv"))
    y = ol.Outcome(table["tstop"], table["status"], entry=table["tstart"], subject=table["id"])
    summaries = [ol.Cox(formula=formula, random_state=seed).fit(table, y).summary() for seed in range(3)]
    assert len({summary["se"].iloc[0] for summary in summaries}) == 1
    assert summaries[0]["se_uncorrected"].iloc[0] == pytest.approx(0.312, abs=5e-4)
    assert_close(summaries[0]["se"], summaries[0]["se_uncorrected"], 0.05)


def test_jointly_separable_outcomes_get_no_p_values():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        time = rng.exponential(size=100)
        event = time <= np.sort(time)[11] if seed % 2 else rng.permutation(100) < 12
        summary = ol.Cox(correction=None).fit(rng.standard_normal((100, 40)), ol.Outcome(time, event)).summary()
        assert np.isinf(summary["coef"]).all()
        assert summary["p"].isna().all()


@pytest.mark.parametrize("carrier_count", [2, 5, 10, 20])
def test_monotone_likelihood_has_infinite_mle_and_finite_default(carrier_count):
    for seed in range(10):
        study = cox_study(300, 5, random_state=seed)
        is_carrier = study.y.time <= np.sort(study.y.time)[carrier_count - 1]
        y = ol.Outcome(study.y.time, study.y.event | is_carrier)
        row = ol.Cox().fit(np.c_[study.X, is_carrier], y).summary().iloc[-1]
        assert row["coef_uncorrected"] == np.inf
        assert 3 < row["coef"] < 15
        assert row["p"] < 1e-3


def test_estimate_is_continuous_at_separation():
    """One case moves across the last control, so that the maximum-likelihood estimate grows without bound."""
    x, y = np.linspace(-2, 2, 40), np.arange(40) >= 20
    overlaps = np.r_[np.geomspace(0.5, 1e-8, 40), -np.geomspace(1e-8, 0.003, 8)]
    summaries = []
    for overlap in overlaps:
        x[20] = x[19] - overlap
        summaries.append(ol.Logistic().fit(x[:, None], y).summary().iloc[-1])
    table = pd.DataFrame(summaries)
    assert np.isfinite(table["coef_uncorrected"].iloc[:15]).all()
    assert table["coef_uncorrected"].iloc[-1] == np.inf
    assert (table["coef"].diff().abs() / table["se"]).max() < 0.35


@pytest.mark.parametrize("name", ["Cox", "Parametric", "FineGray"])
def test_significant_effect_gives_different_curves(name):
    table = pd.read_csv(get_data_file("r_survival/lung.csv")).dropna(subset="inst")
    model = fit_by_name(name, table, table["time"], table["status"] == 2, formula="sex + C(inst)")
    men, women = model.predict_survival_function(pd.DataFrame({"sex": [1, 2], "inst": 1}), 365)[:, 0]
    assert model.summary().loc["sex", "p"] < 0.02
    assert 0.06 < women - men < 0.526 - 0.337


def test_unpenalised_treatment_is_retained_among_noise_covariates():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.standard_normal((150, 300))).add_prefix("gene").assign(arm=np.arange(150) % 2)
    model = ol.Cox(unpenalized=["arm"]).fit(X, cox_outcome(-0.7 * X["arm"].to_numpy(), 0.3, rng))
    assert (model.predict(X.assign(arm=1)) - model.predict(X.assign(arm=0))).mean() < -0.2


def test_bootstrap_is_skipped_when_inflation_is_negligible():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((6000, 40))
    y, cluster = rng.random(6000) < expit(0.1 * X[:, 0]), np.arange(6000) // 2
    model = ol.Logistic().fit(X, y, cluster=cluster)
    forced = ol.Logistic(correction="bootstrap").fit(X, y, cluster=cluster).summary().iloc[1:]
    assert model.overfitting_.method == "none"
    assert (abs(model.coef_ - forced["coef"]) / forced["se"]).max() < 0.1
    assert model.shrinkage_ < 0.8


@pytest.mark.parametrize("name", ["Logistic", "Cox"])
def test_frequency_weights_match_repeated_rows(name):
    x, event, counts = np.array([0, 0, 1, 1.0]), np.array([0, 1, 0, 1]), np.array([400, 3, 380, 15])
    rows = np.repeat(np.arange(4), counts)
    y = event if name == "Logistic" else ol.Outcome(2.0 - event, event)
    weighted = getattr(ol, name)().fit(x[:, None], y, sample_weight=counts).summary().iloc[-1]
    repeated = getattr(ol, name)().fit(x[rows, None], y[rows]).summary().iloc[-1]
    assert_close(weighted[["coef", "se"]], repeated[["coef", "se"]].to_numpy(), 0.07)
    assert weighted["p"] < 0.01


def test_ordered_classes_with_a_strong_signal_are_predicted_well():
    rng = np.random.default_rng(0)
    accuracies = []
    for _ in range(10):
        X = rng.standard_normal((650, 1))
        y = np.digitize(10 * X[:, 0] + rng.gumbel(size=650), [-10, 0, 10])
        fits = (ol.Ordinal(correction=correction).fit(X[:150], y[:150]) for correction in ("auto", None))
        accuracies.append([model.score(X[150:], y[150:]) for model in fits])
    default, mle = np.mean(accuracies, axis=0)
    assert default > mle - 0.01


@pytest.mark.parametrize("name", real_data.MODELS)
def test_interaction_with_empty_cells_is_finite(name):
    rng = np.random.default_rng(1)
    X = pd.DataFrame({"group": rng.choice(list("abc"), 300), "child": rng.choice(["no", "yes"], 300, p=[0.8, 0.2])})
    event = (rng.random(300) < 0.5) & ~((X["child"] == "yes") & (X["group"] != "c"))
    summary = fit_by_name(name, X, rng.exponential(size=300), event, formula="group * child").summary()
    assert np.isinf(summary.loc["child=yes", "coef_uncorrected"])
    assert summary["se"].max() < 10


def test_separated_collinear_level_has_wide_interval():
    rng = np.random.default_rng(0)
    is_small = np.arange(100) < 20
    x = rng.standard_normal(100) + 3 * is_small
    y = (rng.random(100) < expit(2.5 * x)) | is_small
    row = ol.Logistic().fit(np.c_[x, is_small], y).summary().iloc[-1]
    assert row["coef_uncorrected"] == np.inf
    assert row["se"] > 1.5


def test_few_clusters_use_t_distribution():
    study = cox_study(4000, 1, signal=0.1)
    row = ol.Cox().fit(study.X, study.y, cluster=np.arange(4000) % 4).summary().iloc[0]
    assert row["p"] == pytest.approx(2 * student_t.sf(abs(row["coef"] / row["se"]), 3), rel=0.01)


def test_interval_cox_with_rare_events_ignores_a_baseline_that_is_zero_in_half_of_the_refits():
    metrics = design_validity.run_study("1% events", "Interval Cox", 30, 0)[0]
    assert metrics["slope"] == pytest.approx(1, abs=0.5)
