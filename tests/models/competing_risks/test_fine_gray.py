"""Fine-Gray regression."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r, get_data_file

import outlast as ol
from outlast.data.encoding import Frame
from outlast.families.fine_gray import FineGrayFamily
from outlast.inference.bias.inflation import compute_log_hazards
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Response, read_dataset
from outlast.models.competing_risks.fine_gray_likelihood import FineGrayLikelihood
from outlast.models.competing_risks.fine_gray_sample import SubdistributionSample
from outlast.simulate.extended import competing_study, subdistribution_study

COLUMNS = ["x0", "x1", "x2"]
TIMES = [0.5, 1.0]
PERIODS = {"x0": [0.5]}


def build_table(row_count=300, *, has_entry=False, is_tied=False, seed=0):
    """Return a study with a column for each role. With `has_entry`, the subjects who left before entry are lost."""
    rng = np.random.default_rng(seed)
    X, y = subdistribution_study(row_count, [0.6, -0.4, 0.0], random_state=seed)
    table = pd.DataFrame(X, columns=COLUMNS).assign(
        time=np.ceil(8 * y.time) / 8 if is_tied else y.time,
        cause=y.cause,
        entry=rng.choice([0, 0, 0.125, 0.25, 0.5, 0.75], row_count) if has_entry else 0.0,
        site=rng.integers(3, size=row_count),
        shift=rng.normal(0, 0.3, row_count),
        count=rng.integers(1, 4, row_count),
        family=np.arange(row_count) // 3,
    )
    return table[table.time > table.entry].reset_index(drop=True)


def build_outcome(table):
    return ol.Outcome.competing(table.time, table.cause, entry=table.entry, subject=table.get("subject"))


def fit_table(table, roles=None, **options):
    model = ol.FineGray(**{"correction": None, "formula": " + ".join(COLUMNS)} | options)
    return model.fit(table, build_outcome(table), **(roles or {}))


def split_rows(table, cut):
    """Return start-stop rows, with two for each subject who is at risk on both sides of `cut`."""
    table = table.assign(subject=table.index)
    is_split = (table.entry < cut) & (cut < table.time)
    parts = [table[~is_split], table[is_split].assign(time=cut, cause=0), table[is_split].assign(entry=cut)]
    return pd.concat(parts, ignore_index=True)


def run_finegray(table, directory, setup, strata="", **expressions):
    """Evaluate `expressions` in R, where `e` holds the expanded rows of `survival::finegray`."""
    path = directory / "table.csv"
    table.assign(subject=table.get("subject", table.index), group=table.site).to_csv(path, index=False)
    formula = f"Surv(entry, time, factor(cause)) ~ x0 + x1 + x2 + shift + group {strata}"
    return evaluate_in_r(path, f"e <- finegray({formula}, d, id = subject, etype = '1')\n{setup}", **expressions)


@pytest.mark.parametrize(
    ("file", "time", "cause", "names"),
    [("follic", "time", "status", ["age", "hgb", "clinstg"]), ("bmt", "t2", "2 * d3 - d2", ["z1", "z3", "z8"])],
)
@pytest.mark.parametrize("code", [1, 2])
def test_equals_crr(file, time, cause, names, code):
    path = get_data_file(f"competing/{file}.csv")
    table = pd.read_csv(path)
    setup = f"""library(cmprsk); attach(d); x <- cbind({", ".join(names)})
    f <- crr({time}, {cause}, x, failcode = {code}, gtol = 1e-10); p <- predict(f, x[1, ])"""
    expected = evaluate_in_r(path, setup, coef="f$coef", var="f$var", loglik="f$loglik", times="p[, 1]", curve="p[, 2]")
    model = ol.FineGray(code, correction=None).fit(table[names], ol.Outcome.competing(table[time], table.eval(cause)))
    assert_close(model.coef_, expected["coef"])
    assert_close(model.coef_covariance_.ravel(), expected["var"])
    assert_close(model.log_likelihood_, expected["loglik"])
    assert_close(model.predict_cumulative_incidence(table[:1], expected["times"], code)[0], expected["curve"])


@pytest.mark.parametrize("ties", ["breslow", "efron"])
@pytest.mark.parametrize(("has_strata", "has_entry"), [(True, False), (False, True), (True, True)])
def test_strata_delayed_entry_and_offset_equal_finegray_and_coxph(tmp_path, ties, has_strata, has_entry):
    table = build_table(has_entry=has_entry, is_tied=True)
    setup = f"""f <- coxph(Surv(fgstart, fgstop, fgstatus) ~ x0 + x1 + x2 + offset(shift)
        {"+ strata(group)" if has_strata else ""}, e, weights = fgwt, ties = '{ties}')
    s <- summary(survfit(f, newdata = transform(d[1, ], shift = 0)), times = c(0.5, 1))"""
    strata = "+ strata(site)" if has_strata else ""
    expected = run_finegray(table, tmp_path, setup, strata, coef="coef(f)", loglik="f$loglik", survival="s$surv")
    model = fit_table(table, {"offset": "shift", "strata": "site" if has_strata else None}, ties=ties)
    assert_close(model.coef_, expected["coef"])
    assert_close([model.null_log_likelihood_, model.log_likelihood_], expected["loglik"])
    assert_close(model.predict_cumulative_incidence(table[:1].assign(shift=0.0), TIMES)[0], 1 - expected["survival"])


@pytest.mark.parametrize("has_entry", [False, True])
def test_periods_equal_finegray_and_split_rows(tmp_path, has_entry):
    table = build_table(has_entry=has_entry, is_tied=True)
    setup = """e <- survSplit(Surv(fgstart, fgstop, fgstatus) ~ ., e, cut = c(0.5, 1), episode = "period")
    f <- coxph(Surv(fgstart, fgstop, fgstatus) ~ I(x0 * (period == 1)) + I(x0 * (period == 2)) + I(x0 * (period == 3))
        + x1 + x2 + strata(group), e, weights = fgwt, ties = "breslow")"""
    expected = run_finegray(table, tmp_path, setup, "+ strata(site)", coef="coef(f)")
    assert_close(fit_table(table, {"strata": "site"}, periods={"x0": [0.5, 1]}).coef_, expected["coef"])


def test_time_varying_covariates_equal_finegray(tmp_path):
    rows = split_rows(build_table(has_entry=True), 0.4).sort_values(["subject", "time"])
    rows["x2"] += rows.entry == 0.4
    rows["x2"] *= np.random.default_rng(0).random(len(rows))
    setup = "f <- coxph(Surv(fgstart, fgstop, fgstatus) ~ x0 + x1 + x2, e, weights = fgwt)"
    model = fit_table(rows)
    assert_close(model.coef_, run_finegray(rows, tmp_path, setup, coef="coef(f)")["coef"])
    assert "keeps their last covariates" in " ".join(model.notes_)


@pytest.mark.parametrize("periods", [None, PERIODS])
def test_splitting_rows_changes_nothing(periods):
    table = build_table(has_entry=True, is_tied=True)
    split, whole = (fit_table(rows, {"strata": "site"}, periods=periods) for rows in (split_rows(table, 0.375), table))
    assert_close(split.summary(), whole.summary(), 1e-7)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_lasso_and_elastic_net_equal_glmnet_on_the_expanded_rows(tmp_path, l1_ratio):
    """glmnet divides the loss by the total weight of its rows, and would standardise over them."""
    table = build_table(has_entry=True)
    table[COLUMNS] /= table[COLUMNS].std(ddof=0)
    setup = f"""f <- glmnet::glmnet(as.matrix(e[c("x0", "x1", "x2")]), with(e, Surv(fgstart, fgstop, fgstatus)), "cox",
        weights = e$fgwt, alpha = {l1_ratio}, lambda = 0.05 * nrow(d) / sum(e$fgwt),
        standardize = FALSE, thresh = 1e-14)"""
    expected = run_finegray(table, tmp_path, setup, coef="as.numeric(coef(f))")["coef"]
    model = fit_table(table, penalty="elasticnet", l1_ratio=l1_ratio, alpha=0.05)
    np.testing.assert_allclose(model.coef_, expected, atol=2e-3)


def test_lasso_meets_the_kkt_conditions():
    """As in glmnet, the penalty factors average 1, so each of the two penalised columns has 1.5 alpha."""
    table = build_table(is_tied=True)
    model = fit_table(table, {"offset": "shift"}, penalty="lasso", alpha=0.1, unpenalized=["x1"])
    y, X = ol.Outcome.competing(table.time, table.cause), table[COLUMNS].to_numpy()
    point = FineGrayFamily(y, y.cause == 1, offset=table["shift"].to_numpy()).evaluate(X @ model.coef_)
    scores = -point.gradient @ X / X.std(axis=0) / len(X)
    assert model.coef_[0] > 0 == model.coef_[2]
    np.testing.assert_allclose(scores[:2], [0.15, 0.0], atol=1e-5)
    assert abs(scores[2]) < 0.15


@pytest.mark.parametrize("efron", [False, True])
@pytest.mark.parametrize("pools_strata", [False, True])
def test_derivatives_equal_finite_differences(efron, pools_strata):
    """A score residual is the derivative of the score in the log of a row's weight, on which Geskus's also depend."""
    table = build_table(90, has_entry=True, is_tied=True)
    y, X, weight = build_outcome(table), table[COLUMNS].to_numpy(), table["count"].to_numpy(float)
    eta, steps = X @ [0.5, -0.3, 0.2], 1e-5 * np.eye(len(X))

    def build_family(weight):
        return FineGrayFamily(y, y.cause == 1, weight, efron, strata=table.site.to_numpy(), pools_strata=pools_strata)

    family = build_family(weight)
    point = family.evaluate(eta)
    pairs = [(family.evaluate(eta + step), family.evaluate(eta - step)) for step in steps]
    hessian = np.array([(upper.gradient - lower.gradient) / 2e-5 for upper, lower in pairs])
    np.testing.assert_allclose(point.gradient, [(upper.loss - lower.loss) / 2e-5 for upper, lower in pairs], atol=1e-7)
    np.testing.assert_allclose(family.compute_hessian_diagonal(point), hessian.diagonal(), atol=1e-7)
    np.testing.assert_allclose(family.compute_information(X, point), X.T @ hessian @ X, atol=1e-6)
    if not efron:  # Efron's residuals, as R's, share a tied set's weight equally among its events
        gradients = [
            [build_family(weight * np.exp(sign * step)).evaluate(eta).gradient for step in steps] for sign in (1, -1)
        ]
        np.testing.assert_allclose(
            family.compute_score_residuals(X, point), np.diff(gradients, axis=0)[0] @ X / 2e-5, atol=1e-7
        )


@pytest.mark.parametrize("options", [{}, {"periods": PERIODS}, {"penalty": "ridge", "alpha": 0.1}])
@pytest.mark.parametrize("has_entry", [False, True])
def test_frequency_weights_equal_repeated_rows(options, has_entry):
    table = build_table(has_entry=has_entry, is_tied=True)
    roles = {"offset": "shift", "strata": "site" if has_entry else None}
    weighted = fit_table(table, roles | {"sample_weight": "count"}, **options)
    repeated = fit_table(table.loc[table.index.repeat(table["count"])], roles, **options)
    assert_close(weighted.summary()[["coef", "se"]], repeated.summary()[["coef", "se"]])
    assert_close(*(model.predict_cumulative_incidence(table[:3], TIMES) for model in (weighted, repeated)))


@pytest.mark.parametrize("correction", [None, "auto"])
def test_the_scale_of_sampling_weights_changes_nothing(correction):
    table = build_table()
    small, large = (
        fit_table(table, {"sample_weight": scale * table["count"]}, correction=correction) for scale in (0.01, 7.3)
    )
    assert_close(small.summary(), large.summary())
    assert_close(*(model.predict_survival_interval(table[:3], TIMES) for model in (small, large)), 1e-3)


def test_fractional_weights_are_counts_without_robust():
    table = build_table()
    halved, counted = (fit_table(table, {"sample_weight": scale * table["count"]}, robust=False) for scale in (0.5, 1))
    assert_close(halved.coef_covariance_, 2 * counted.coef_covariance_)


def test_an_offset_equals_a_fixed_coefficient():
    table = build_table(has_entry=True)
    full = fit_table(table, {"strata": "site"})
    table["shift"] = full.coef_[0] * table.x0
    reduced = fit_table(table, {"strata": "site", "offset": "shift"}, formula="x1 + x2")
    assert_close(reduced.coef_, full.coef_[1:])
    assert_close(*(model.predict_cumulative_incidence(table[:5], TIMES) for model in (reduced, full)))


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_without_competing_events_it_is_cox(ties):
    X, y = subdistribution_study(200, [0.5, -0.5])
    time, event = np.ceil(4 * y.time), y.cause == 1
    model = ol.FineGray(1, None, ties).fit(X, ol.Outcome.competing(time, event))
    assert_close(model.summary(), ol.Cox(ties, None, robust=True).fit(X, ol.Outcome(time, event)).summary())


def test_heavy_ties_select_efrons_method():
    model = fit_table(build_table(is_tied=True), correction="auto")
    assert "Efron" in " ".join(model.notes_)
    assert "Efron" in model.describe_model()
    assert "Breslow" in fit_table(build_table(), correction="auto").describe_model()


def test_without_signal_predictions_are_the_aalen_johansen_curve():
    table = build_table(has_entry=True)
    model = fit_table(table, correction="auto", formula="x2")
    assert not model.overfitting_.detectable
    expected = ol.AalenJohansen().fit(build_outcome(table)).cumulative_incidence(TIMES, cause=1)
    assert_close(model.predict_cumulative_incidence(table[:1], TIMES)[0], expected)


def test_the_bootstrap_removes_the_inflation():
    truth = np.tile([0.2, -0.2], 15)
    fits = [ol.FineGray().fit(*subdistribution_study(220, truth, random_state=seed)) for seed in range(6)]
    tables = pd.concat([fit.summary() for fit in fits])
    corrected, uncorrected = np.tile(truth, 6) @ tables[["coef", "coef_uncorrected"]] / (6 * truth @ truth)
    assert abs(corrected - 1) < 0.12 < uncorrected - 1
    assert "corrected for overfitting by a bootstrap" in fits[0].notes_[0]


def test_corrected_curves_do_not_depend_on_the_covariates_origin_in_each_stratum():
    table = build_table(120)
    shifted = table.assign(x0=table.x0 + 5 * table.site)
    parameters = [
        fit_table(rows, {"strata": "site"}, correction="auto", penalty=None).model_.parameters
        for rows in (table, shifted)
    ]
    sites = np.repeat(np.arange(3), np.diff(parameters[0].grids[0].starts))
    factors = np.exp(5 * (sites - table.site.mean()) * parameters[0].coef[0, 0])
    assert_close(parameters[1].baselines[0].steps * factors, parameters[0].baselines[0].steps)


def test_simulated_studies_follow_their_parameters():
    """The parametric bootstrap's studies, with every feature that changes the rows."""
    table = split_rows(build_table(3000, has_entry=True), 0.4)
    table["x1"] += table.site
    y = build_outcome(table)
    roles = {"strata": "site", "offset": "shift", "sample_weight": "count"}
    config = FitConfig(formula="x0 + x1", periods=PERIODS)
    dataset = read_dataset(Frame(table), Response(y, None), roles, config)
    likelihood = FineGrayLikelihood(SubdistributionSample.from_sample(dataset.sample, 1), dataset.covariates)
    truth = replace(likelihood.stabilised_parameters, coef=np.array([[0.9, 0.2, -0.5]]))
    studies = [likelihood.simulate_study(truth, rng) for rng in np.random.default_rng(0).spawn(10)]
    refits = [study.stabilised_parameters for study in studies]
    np.testing.assert_allclose(np.mean([refit.coef for refit in refits], axis=0), truth.coef, atol=0.04)
    levels = np.mean([compute_log_hazards(refit, likelihood.knots) for refit in refits], axis=0)
    np.testing.assert_allclose(levels, compute_log_hazards(truth, likelihood.knots), atol=0.08)


@pytest.mark.parametrize("penalty", ["auto", "ridge", "lasso"])
def test_every_feature_composes(tmp_path, penalty):
    table = build_table(500, has_entry=True)
    roles = {"strata": "site", "offset": "shift", "sample_weight": "count", "cluster": "family"}
    expected = fit_table(table, roles, periods=PERIODS)
    table.loc[::10, "x1"] = np.nan
    model = fit_table(table, roles, periods=PERIODS, correction="auto", penalty=penalty, imputations=5)
    assert (np.abs(model.coef_ - expected.coef_) < 1.5 * expected.summary()["se"]).all()
    incidence = model.predict_cumulative_incidence(table, TIMES)
    assert np.abs(incidence - expected.predict_cumulative_incidence(table, TIMES)).mean() < 0.03
    lower, upper = model.predict_survival_interval(table, TIMES)
    assert ((lower < upper) & (lower <= 1 - incidence + 1e-12) & (1 - incidence <= upper + 1e-12)).all()
    model.save(tmp_path / "model")
    assert_close(ol.load(tmp_path / "model").predict_cumulative_incidence(table, TIMES), incidence)


def test_small_strata_share_their_weights(tmp_path):
    """The weights are then those of `finegray` without a strata term."""
    table = build_table(has_entry=True)
    table["site"] = table.index // 10
    setup = "f <- coxph(Surv(fgstart, fgstop, fgstatus) ~ x0 + x1 + x2 + strata(group), e, weights = fgwt)"
    model = fit_table(table, {"strata": "site"}, correction="auto")
    assert_close(model.summary()["coef_uncorrected"], run_finegray(table, tmp_path, setup, coef="coef(f)")["coef"])
    assert "The strata are small" in " ".join(model.notes_)


def test_matched_pairs_are_clusters():
    table = build_table()
    table["site"] = table.index // 2
    model = fit_table(table, {"strata": "site"})
    assert_close(model.coef_covariance_, fit_table(table, {"strata": "site", "cluster": "site"}).coef_covariance_)
    assert "each counts as a cluster" in " ".join(model.notes_)


def test_a_nearly_separated_fit_is_corrected_by_simulation():
    table = build_table(70, has_entry=True)
    table[[f"noise{index}" for index in range(18)]] = np.random.default_rng(1).normal(size=(len(table), 18))
    X = table.filter(regex="^(x|noise)")
    model = ol.FineGray(periods=PERIODS).fit(X, build_outcome(table), strata=table.site > 0, offset=table["shift"])
    assert model.overfitting_.method == "bootstrap"
    assert not model.overfitting_.is_subsampled
    summary = model.summary()
    assert np.abs(summary["coef"]).sum() < np.abs(summary["coef_uncorrected"]).sum() / 2
    assert (summary.filter(like="noise", axis=0)["p"] < 0.05).sum() <= 3


def test_more_covariates_than_rows_get_a_prior():
    truth = np.r_[np.ones(3), np.zeros(97)]
    model = ol.FineGray().fit(*subdistribution_study(90, truth))
    assert model.penalty_ == "spike-slab"
    assert model.coef_[:3].min() > 0


def test_extreme_truncation_weights_give_a_warning_whose_entry_time_removes_it():
    late = build_table().assign(entry=1.0, time=lambda table: table.time + 1)
    early = late.iloc[:4].assign(entry=0.0, time=[0.5, 2.0, 2.0, 2.0], cause=[2, 0, 0, 0])
    table = pd.concat([early, late], ignore_index=True)
    with pytest.warns(ol.OutlastWarning, match="effective sample size"):
        (note,) = [note for note in fit_table(table).model_.notes if note.is_warning]
    assert note.values["effective_size"] == pytest.approx(4**2, rel=0.3)  # one row has a quarter of the weight
    entry_time = note.values["entry_time"]
    assert entry_time == late.time[late.cause > 0].min()
    table = table[table.time > entry_time].assign(entry=entry_time)
    assert not any(note.is_warning for note in fit_table(table).model_.notes)


def test_ordinary_delayed_entry_gives_no_warning():
    assert not any(note.is_warning for note in fit_table(build_table(has_entry=True)).model_.notes)


def test_a_risk_set_that_empties_before_later_entries_gives_a_warning():
    table = build_table().query("time > 0.1").assign(entry=0.1)
    table.loc[-1] = table.iloc[0].to_dict() | {"entry": 0.0, "time": 0.05, "cause": 2}
    with pytest.warns(ol.OutlastWarning, match="before later subjects entered"):
        assert np.isfinite(fit_table(table).summary()).all(axis=None)


def test_bad_input():
    X, y = competing_study(60, [[0.5], [0.0]])
    for action, message in [
        (lambda: ol.FineGray(3).fit(X, y), "no events of the cause '3'; choose one of '1', '2'"),
        (lambda: ol.FineGray().fit(X, y.any_cause()), "Outcome.competing"),
        (lambda: ol.FineGray(correction="replica").fit(X, y), "does not hold with a subdistribution hazard"),
        (lambda: ol.FineGray(alpha="unbiased").fit(X, y), "does not hold with a subdistribution hazard"),
        (lambda: ol.FineGray(ties="exact").fit(X, y), "ties"),
        (lambda: ol.FineGray(1, None).fit(X, y).predict_cumulative_incidence(X, 1, 2), "of cause '1' alone"),
    ]:
        with pytest.raises(ol.InputError, match=message):
            action()
