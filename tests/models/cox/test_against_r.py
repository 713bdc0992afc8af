"""`Cox(correction=None)` compared with R, to 1e-6."""

import numpy as np
import pandas as pd
import pytest
from support import evaluate_in_r, get_data_file

import outlast as ol

# file, outcome columns, formula, roles of other columns, estimator options, R's coxph arguments
CASES = {
    "all design variables": (
        "table_a", "entry time event", "x + group",
        {"strata": "stratum", "sample_weight": "weight", "cluster": "id"}, {},
        "x + group + strata(stratum), weights = weight, cluster = id",
    ),
    "lung": ("r_survival/lung.csv", "time status", "age + sex + ph.ecog", {}, {}, "age + sex + ph.ecog"),
    "lung, splines": (
        "r_survival/lung.csv", "time status",
        "ns(age, 3) + poly(ph.karno, 2) + bs(wt.loss, df=4) + log(meal.cal)", {}, {},
        "ns(age, 3) + poly(ph.karno, 2) + bs(wt.loss, df = 4) + log(meal.cal)",
    ),
    "veteran, interactions": (
        "r_survival/veteran.csv", "time status",
        "karno * celltype + C(trt) * age + I(age > 60)", {}, {"ties": "breslow"},
        "karno * celltype + factor(trt) * age + I(age > 60), ties = 'breslow'",
    ),
    "veteran, offset": (
        "r_survival/veteran.csv", "time status", "karno + trt", {"strata": "celltype", "offset": "shift"}, {},
        "karno + trt + strata(celltype) + offset(shift)",
    ),
    "heart": (
        "r_survival/heart.csv", "start stop event id", "age + year + surgery + transplant", {}, {},
        "age + year + surgery + transplant, id = id",
    ),
    "cgd": (
        "r_survival/cgd.csv", "tstart tstop status id", "treat + age + inherit + steroids", {"strata": "hos.cat"}, {},
        "treat + age + inherit + steroids + strata(hos.cat), id = id",
    ),
    "rats": ("r_survival/rats.csv", "time status", "rx + sex", {"cluster": "litter"}, {}, "rx + sex, cluster = litter"),
}  # fmt: skip
CONTROL = "control = coxph.control(eps = 1e-13, toler.chol = 1e-14, iter.max = 50)"


def assert_matches_r(actual, expected):
    np.testing.assert_allclose(np.ravel(actual), expected, rtol=1e-6, atol=1e-6 * np.abs(expected).mean())


def build_outcome(table, names):
    if len(names) == 2:
        return ol.Outcome(table[names[0]], table[names[1]], event_value=table[names[1]].max())
    return ol.Outcome(table[names[1]], table[names[2]], entry=table[names[0]], subject=table.get("".join(names[3:])))


@pytest.mark.parametrize("case", CASES)
def test_fit_and_diagnostics_equal_coxph(case, tmp_path):
    path, names, formula, roles, options, arguments = CASES[case]
    table, names = pd.read_csv(get_data_file(path)).dropna().reset_index(drop=True), names.split()
    table["shift"] = np.cos(np.arange(len(table))) + 2
    table.to_csv(tmp_path / "d.csv", index=False)
    times = np.quantile(table[names[-2] if len(names) < 4 else names[1]], [0.3, 0.6]).tolist()
    expected = evaluate_in_r(
        tmp_path / "d.csv",
        f"f <- coxph(Surv({', '.join(names[:3])}) ~ {arguments}, data = d, {CONTROL})\n"
        f"s <- lapply(1:3, function(i) summary(survfit(f, d[i, ]), times = c({times[0]}, {times[1]}), extend = TRUE))",
        coef="coef(f)",
        covariance="vcov(f)",
        p="2 * pnorm(-abs(coef(f)) / sqrt(diag(vcov(f))))",
        log_likelihood="f$loglik",
        martingale="resid(f)",
        deviance="resid(f, 'deviance')",
        score="resid(f, 'score')",
        schoenfeld="apply(resid(f, 'schoenfeld'), 2, sort)",
        km="cox.zph(f)$table[, 1]",
        rank="cox.zph(f, 'rank')$table[, 1]",
        log="cox.zph(f, 'log')$table[, 1]",
        concordance="concordance(f)$concordance",
        survival="t(sapply(s, function(x) x$surv))",
        lower="t(sapply(s, function(x) x$lower))",
        upper="t(sapply(s, function(x) x$upper))",
    )
    y = build_outcome(table, names)
    model = ol.Cox(correction=None, formula=formula, **options).fit(table, y, **roles)
    weight = {"sample_weight": roles.get("sample_weight")}
    assert_matches_r(model.coef_, expected["coef"])
    assert_matches_r(model.coef_covariance_, expected["covariance"])
    assert_matches_r(model.summary()["p"], expected["p"])
    assert_matches_r([model.null_log_likelihood_, model.log_likelihood_], expected["log_likelihood"])
    for residual_type in ("martingale", "deviance", "score"):
        assert_matches_r(model.residuals(table, y, residual_type, **weight), expected[residual_type])
    assert_matches_r(np.sort(model.residuals(table, y, "schoenfeld", **weight), axis=0), expected["schoenfeld"])
    for transform in ("km", "rank", "log"):
        assert_matches_r(
            model.test_proportional_hazards(table, y, transform=transform, **weight)["statistic"], expected[transform]
        )
    assert_matches_r(model.score(table, y, **weight), expected["concordance"])
    assert_matches_r(model.predict_survival_function(table[:3], times), expected["survival"])
    lower, upper = model.predict_survival_interval(table[:3], times)
    assert_matches_r(lower, expected["lower"])
    assert_matches_r(upper, expected["upper"])


def test_effects_by_period_equal_split_rows():
    path = get_data_file("r_survival/veteran.csv")
    expected = evaluate_in_r(
        path,
        "v <- survSplit(Surv(time, status) ~ ., d, cut = c(90, 180), episode = 'k')\n"
        "for (k in 1:3) v[[paste0('k', k)]] <- v$karno * (v$k == k)\n"
        f"f <- coxph(Surv(tstart, time, status) ~ trt + k1 + k2 + k3, v, {CONTROL})\n"
        "new <- data.frame(tstart = c(0, 90, 180), time = c(90, 180, 999), status = 0, trt = 1, id = 1,"
        " k1 = c(40, 0, 0), k2 = c(0, 40, 0), k3 = c(0, 0, 40))\n"
        "curve <- survfit(f, new, id = id); s <- summary(curve, times = c(50, 90, 120, 300))\n"
        # survfit's own variance is wrong after the first episode of a path, so this applies the delta method directly.
        "at <- function(shift) { g <- update(f, init = coef(f) + shift, control = coxph.control(iter.max = 0))\n"
        " g$var[] <- 0; summary(survfit(g, new, id = id), times = s$time) }\n"
        "slopes <- apply(1e-6 * diag(4), 1, function(h) log(at(h)$surv / at(-h)$surv) / 2e-6)\n"
        "variance <- (at(0)$std.err / s$surv)^2 + rowSums(slopes %*% vcov(f) * slopes)",
        coef="coef(f)",
        covariance="vcov(f)",
        survival="s$surv",
        lower="s$surv * exp(-qnorm(0.975) * sqrt(variance))",
        quantile="quantile(curve, 0.9, conf.int = FALSE)",
        zph="cox.zph(f)$table['GLOBAL', 1]",
    )
    table, new_row, times = pd.read_csv(path), {"trt": 1, "karno": 40}, [50, 90, 120, 300]
    y = ol.Outcome(table.time, table.status)
    model = ol.Cox(correction=None, periods={"karno": [90, 180]}).fit(table[["trt", "karno"]], y)
    assert list(model.summary().index) == ["trt", "karno in (0, 90]", "karno in (90, 180]", "karno after 180"]
    assert_matches_r(model.coef_, expected["coef"])
    assert_matches_r(model.coef_covariance_, expected["covariance"])
    assert_matches_r(model.predict_survival_function(new_row, times), expected["survival"])
    assert_matches_r(model.predict_survival_interval(new_row, times)[0], expected["lower"])
    assert_matches_r(model.predict_quantile(new_row, 0.9), expected["quantile"])
    constant_effects = ol.Cox(correction=None).fit(table[["trt", "karno"]], y)
    assert (
        constant_effects.test_proportional_hazards(table, y).p["karno"]
        < 0.01
        < model.test_proportional_hazards(table, y).p["karno"]
    )


def test_time_varying_covariate_curve_equals_survfit():
    path = get_data_file("r_survival/heart.csv")
    expected = evaluate_in_r(
        path,
        f"f <- coxph(Surv(start, stop, event) ~ age + transplant, d, {CONTROL})\n"
        "new <- data.frame(start = c(0, 50), stop = c(50, 2000), event = 0, age = 5, transplant = 0:1, id = 1)",
        survival="summary(survfit(f, new, id = id), times = c(20, 50, 400))$surv",
    )
    table = pd.read_csv(path)
    model = ol.Cox(correction=None).fit(
        table[["age", "transplant"]], build_outcome(table, ["start", "stop", "event", "id"])
    )
    assert_matches_r(
        model.predict_survival_path({"age": [5, 5], "transplant": [0, 1]}, [0, 50], [20, 50, 400]), expected["survival"]
    )


def test_joint_tests_contrasts_and_adjusted_p_equal_r():
    path = get_data_file("r_survival/veteran.csv")
    expected = evaluate_in_r(
        path,
        f"f <- coxph(Surv(time, status) ~ karno + celltype, d, {CONTROL}); b <- coef(f)[-1]\n"
        "g <- update(f, . ~ karno + relevel(factor(celltype), 'large'))",
        wald="b %*% solve(vcov(f)[-1, -1], b)",
        contrast="c(summary(g)$coef[3, c(1, 3, 5)], summary(g)$conf.int[3, 3:4])",
        adjusted="p.adjust(summary(f)$coef[, 5], 'BH')",
        scaled="apply(resid(f, 'scaledsch'), 2, sort)",
    )
    table = pd.read_csv(path)
    X, y = table[["karno", "celltype"]], ol.Outcome(table.time, table.status)
    model = ol.Cox(correction=None).fit(X, y)
    assert_matches_r(model.test("celltype")[["statistic", "df"]], [expected["wald"][0], 3])
    columns = ["coef", "se", "p", "ci_lower", "ci_upper"]
    assert_matches_r(model.contrast({"celltype=smallcell": 1, "celltype=large": -1})[columns], expected["contrast"])
    releveled = ol.Cox(correction=None, reference={"celltype": "large"}).fit(X, y)
    assert_matches_r(releveled.summary().loc["celltype=smallcell", columns], expected["contrast"])
    assert_matches_r(model.summary()["p_adjusted"], expected["adjusted"])
    assert_matches_r(np.sort(model.residuals(X, y, "scaled_schoenfeld"), axis=0), expected["scaled"])


@pytest.mark.parametrize("columns", [10, 120])
def test_ridge_equals_glmnet(columns, tmp_path):
    study = ol.simulate.cox_study(80, columns)
    X = study.X * np.linspace(0.5, 3, columns)
    pd.DataFrame(np.column_stack([study.y.time, study.y.event, X])).to_csv(tmp_path / "d.csv", index=False)
    fit = "glmnet::glmnet(as.matrix(d[, -(1:2)]), Surv(d[, 1], d[, 2]), 'cox', alpha = 0, lambda = 0.3, thresh = 1e-16)"
    expected = evaluate_in_r(tmp_path / "d.csv", "", coef=f"as.numeric(coef({fit}))")["coef"]
    np.testing.assert_allclose(
        ol.Cox(correction=None, penalty="ridge", alpha=0.3).fit(X, study.y).coef_, expected, atol=1e-5
    )
