"""Weighted log-rank tests, MaxCombo and unadjusted differences between groups."""

import numpy as np
import pytest
from scipy.special import ndtr
from support import assert_close, evaluate_in_r
from trial_data import build_outcome, get_rows, simulate_trial

import outlast as ol
from outlast.models.nonparametric.max_combo import compute_maximum_tail


@pytest.fixture(scope="module")
def table():
    table = simulate_trial()
    return table.assign(time=np.ceil(table["time"] * 64) / 64)


@pytest.fixture(scope="module")
def file(table, tmp_path_factory):
    table.to_csv(path := tmp_path_factory.mktemp("comparisons") / "table.csv")
    return path


@pytest.mark.parametrize("rho", [0, 0.5, 1])
def test_rho_and_several_strata_match_survdiff(table, file, rho):
    setup = f"f <- survdiff(Surv(time, event) ~ site + strata(arm, sex), d, rho = {rho})"
    expected = evaluate_in_r(file, setup, statistic="f$chisq", observed="rowSums(f$obs)", expected="rowSums(f$exp)")
    result = ol.logrank(build_outcome(table), table["site"], table[["arm", "sex"]], rho=rho)
    assert_close(result.statistic, expected["statistic"])
    assert_close(result.table[["observed", "expected"]].T, [expected["observed"], expected["expected"]])


def test_gamma_matches_hand_calculation():
    """Only the second event has both a weight, 1/4, and both groups at risk: O - E = 2/3, with variance 2/9."""
    result = ol.logrank(ol.Outcome([1, 2, 3, 4], [1, 1, 1, 1]), list("aabb"), gamma=1)
    assert result.statistic == pytest.approx(2)
    assert_close(result.table["observed"], [1 / 4, 2 / 4 + 3 / 4])
    assert "G(0, 1)" in repr(result)


@pytest.mark.parametrize("cluster", ["X", "family"])
def test_sampling_weights_match_robust_score_test(table, file, cluster):
    setup = (
        f"f <- coxph(Surv(entry, time, event) ~ factor(site) + strata(sex), d, weights = weight, cluster = {cluster})"
    )
    roles = {"cluster": table.get(cluster), "strata": table["sex"]}
    for scale in (1, 1e-8):
        result = ol.logrank(build_outcome(table, True), table["site"], sample_weight=scale * table["weight"], **roles)
        assert_close(result.statistic, evaluate_in_r(file, setup, statistic="f$rscore")["statistic"])


def test_frequency_weights_repeat_rows(table):
    repeated = table.loc[table.index.repeat(table["count"])]
    weighted = {"y": build_outcome(table), "groups": table["arm"], "sample_weight": table["count"]}
    expanded = {"y": build_outcome(repeated), "groups": repeated["arm"]}
    assert_close(ol.logrank(**weighted, gamma=1).statistic, ol.logrank(**expanded, gamma=1).statistic)
    assert_close(ol.maxcombo(**weighted).p, ol.maxcombo(**expanded).p)
    for cause in (None, 2):
        weighted["y"], expanded["y"] = build_outcome(table, competing=True), build_outcome(repeated, competing=True)
        tables = [ol.compare_groups(**data, times=[1], rmst_horizon=1, cause=cause) for data in (weighted, expanded)]
        assert_close(tables[0].iloc[:, 3:], tables[1].iloc[:, 3:].to_numpy())


def test_maximum_tail_matches_closed_forms():
    for threshold in (1.0, 2.5, 6.0):
        single = 2 * ndtr(-threshold)
        assert_close(compute_maximum_tail(threshold, np.ones((3, 3))), single)
        assert_close(compute_maximum_tail(threshold, np.eye(3)), -np.expm1(3 * np.log1p(-single)), 5e-3)


def test_maxcombo_combines_the_separate_tests(table):
    y = build_outcome(table)
    result = ol.maxcombo(y, table["arm"], table["site"])
    for (rho, gamma), z in result.table["z"].items():
        assert_close(z**2, ol.logrank(y, table["arm"], table["site"], rho=rho, gamma=gamma).statistic)
    assert result.table["p"].min() < result.p < 4 * result.table["p"].min()


def test_maxcombo_p_value_matches_permutations(table):
    y, rng = build_outcome(table), np.random.default_rng(0)
    exponents = [(0, 0), (0, 1), (1, 0), (1, 1)]
    result = ol.maxcombo(y, table["sex"])
    maxima = [
        max(ol.logrank(y, groups, rho=rho, gamma=gamma).statistic for rho, gamma in exponents)
        for groups in (rng.permutation(1 * (table["sex"] == "m")) for _ in range(300))
    ]
    assert np.mean(np.array(maxima) >= result.statistic**2) == pytest.approx(result.p, abs=0.08)


@pytest.mark.parametrize("entry", [False, True])
def test_survival_and_restricted_mean_match_survfit(table, file, entry):
    setup = f"f <- survfit(Surv({'entry, ' * entry}time, event) ~ arm, d); s <- summary(f, times = c(0.5, 1))"
    expected = evaluate_in_r(
        file, setup, curve="cbind(s$surv, s$std.err, s$lower, s$upper)",
        area="summary(f, rmean = 1.5)$table[, c('rmean', 'se(rmean)')]",
    )  # fmt: skip
    result = ol.compare_groups(build_outcome(table, entry), table["arm"], [0.5, 1], 1.5)
    curves = result[result["estimand"] == "survival"].sort_values(["level", "time"])
    assert_close(curves.loc[:, "estimate":"ci_upper"].to_numpy().ravel(), expected["curve"])
    (mean_a, se_a), (mean_b, se_b) = expected["area"].reshape(2, 2)
    assert_close(get_rows(result, "rmst", "estimate", "se"), [[mean_a, mean_b], [se_a, se_b]])
    difference, se = mean_b - mean_a, np.hypot(se_a, se_b)
    statistics = get_rows(result, "rmst_difference", "estimate", "se", "ci_upper", "p")
    assert_close(np.ravel(statistics), [difference, se, difference + 1.959964 * se, 2 * ndtr(-abs(difference) / se)])
    survival, survival_se = expected["curve"].reshape(2, 2, 4)[:, 1, :2].T
    ratio, log_se = (1 - survival[1]) / (1 - survival[0]), np.hypot(*survival_se / (1 - survival))
    assert_close(
        np.array(get_rows(result, "risk_ratio", "estimate", "ci_lower"))[:, 1], ratio * np.exp([0, -1.959964 * log_se])
    )


def test_weighted_incidence_matches_survfit(table, file):
    setup = "f <- survfit(Surv(time, factor(cause)) ~ arm, d, weights = weight); s <- summary(f, times = 1)"
    expected = evaluate_in_r(
        file, setup, incidence="s$pstate[, 3]", se="s$std.err[, 3]", lost="summary(f, rmean = 1)$table[5:6, 'rmean']"
    )
    y = build_outcome(table, competing=True)
    result = ol.compare_groups(y, table["arm"], [1], 1, cause=2, sample_weight=table["weight"])
    assert_close(get_rows(result, "incidence", "estimate", "se"), [expected["incidence"], expected["se"]])
    assert_close(get_rows(result, "time_lost", "estimate"), expected["lost"])


@pytest.mark.parametrize("cause", [None, 1])
def test_clustered_errors_are_the_infinitesimal_jackknife(cause):
    table = simulate_trial(80)
    y = build_outcome(table, entry=True, competing=True)

    def compare(weights):
        return ol.compare_groups(y, table["arm"], [1], 1, cause=cause, sample_weight=weights, cluster=table["family"])

    result = compare(table["weight"])
    moved = [compare(table["weight"] * (1 + 1e-6 * (table["family"] == code)))["estimate"] for code in range(20)]
    assert_close(result["se"], np.linalg.norm(moved - result["estimate"].to_numpy(), axis=0) / 1e-6, 1e-4)


def test_reference_and_a_group_without_events():
    y = ol.Outcome([1, 2, 3, 4, 4, 4, 1, 5], [1, 1, 0, 0, 0, 0, 1, 0])
    result = ol.compare_groups(y, list("aaabbbcc"), [0, 2], 3, reference="c")
    assert get_rows(result, "rmst_difference", "level").tolist() == ["a", "b"]
    assert_close(get_rows(result, "rmst_difference", "estimate"), [0, 1])
    assert_close(get_rows(result, "risk_ratio", "estimate"), [np.nan, np.nan, 4 / 3, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rmst_horizon": 4}, "rmst_horizon=4 is past the follow-up of groups = a, which ends at 3"),
        ({"times": [1, 3.5]}, "The time 3.5 in times is past the follow-up of groups = a"),
        ({}, "Give times="),
        ({"rmst_horizon": 0}, "above zero"),
        ({"times": [1], "reference": "z"}, "has no level 'z'"),
        ({"times": [1], "cause": 1}, "needs competing risks"),
        ({"times": [1], "sample_weight": [1, 1, 0, 0]}, "groups = b has a weight of zero"),
    ],
)
def test_bad_comparison_is_named(arguments, message):
    with pytest.raises(ol.InputError, match=message):
        ol.compare_groups(ol.Outcome([1, 3, 2, 5], [1, 0, 1, 0]), list("aabb"), **arguments)


def test_bad_rank_test_is_named(table):
    y = build_outcome(table)
    with pytest.raises(ol.InputError, match="gamma must be a number from 0"):
        ol.logrank(y, table["arm"], gamma=-1)
    with pytest.raises(ol.InputError, match="'site' has 3"):
        ol.maxcombo(y, table["site"])
    with pytest.raises(ol.InputError, match="list of pairs"):
        ol.maxcombo(y, table["arm"], exponents=[0, 1])
