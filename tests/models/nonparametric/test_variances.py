"""Standard errors of curves and tests with subjects and sampling weights, and where a curve reaches zero."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r, get_data_file

import outlast as ol


def read_cgd():
    table = pd.read_csv(get_data_file("r_survival/cgd.csv"))
    return table, ol.Outcome(table.tstop, table.status, entry=table.tstart, subject=table.id)


def build_split_study():
    """60 subjects with two causes, tied times and delayed entry, each split in two rows with different weights."""
    rng = np.random.default_rng(1)
    entry = rng.integers(0, 3, 60)
    middle = entry + rng.integers(1, 6, 60)
    end = middle + rng.integers(1, 9, 60)
    table = pd.DataFrame({"entry": np.r_[entry, middle], "time": np.r_[middle, end], "id": np.tile(np.arange(60), 2)})
    table["cause"] = np.r_[np.zeros(60, int), rng.integers(0, 3, 60)]
    table["weight"] = rng.uniform(0.3, 4, 120)
    return table.sample(frac=1, random_state=0)


def compute_sandwich_se(estimate, weight, subject):
    """Differentiate `estimate(weight)` numerically in the logarithm of each subject's weights."""
    derivatives = [
        (
            estimate(weight * (1 + 1e-5 * (subject == subject_id)))
            - estimate(weight * (1 - 1e-5 * (subject == subject_id)))
        )
        / 2e-5
        for subject_id in np.unique(subject)
    ]
    return np.linalg.norm(np.reshape(derivatives, (len(derivatives), -1)), axis=0)


def test_kaplan_meier_allows_for_recurrent_events():
    table, y = read_cgd()
    placebo = y[(table.treat == "placebo").to_numpy()]
    assert_close(ol.KaplanMeier().fit(placebo).summary([300]).iloc[0], [0.4053269, 0.0696432, 0.2894357, 0.5676214])
    assert_close(ol.KaplanMeier(robust=False).fit(placebo).summary([300])["se"], 0.0545328)


def test_log_rank_allows_for_recurrent_events():
    table, y = read_cgd()
    result = ol.logrank(y, table.treat)
    assert_close([result.statistic, result.df], [10.189877, 1])
    assert "Robust log-rank" in repr(result)
    setup = "f <- coxph(Surv(tstart, tstop, status) ~ hos.cat + strata(sex), d, cluster = id)"
    expected = evaluate_in_r(get_data_file("r_survival/cgd.csv"), setup, statistic="f$rscore")["statistic"]
    result = ol.logrank(y, table["hos.cat"], strata=table.sex)
    assert_close([result.statistic, result.df], [*expected, 3])


def test_splitting_rows_leaves_the_log_rank_test_unchanged():
    table = build_split_study()
    split = ol.Outcome(table.time, table.cause > 0, entry=table.entry, subject=table.id)
    merged = table.groupby("id", as_index=False).agg({"entry": "min", "time": "max", "cause": "max"})
    expected = ol.logrank(ol.Outcome(merged.time, merged.cause > 0, entry=merged.entry), merged.id % 2)
    assert_close(ol.logrank(split, table.id % 2).statistic, expected.statistic)


def test_splitting_rows_leaves_grays_test_unchanged():
    table = build_split_study()
    table.loc[table.groupby("id").entry.idxmin(), "entry"] = 0
    split = ol.Outcome.competing(table.time, table.cause, entry=table.entry, subject=table.id)
    merged = table.groupby("id", as_index=False).max()
    expected = ol.gray_test(ol.Outcome.competing(merged.time, merged.cause), merged.id % 2)
    assert_close(ol.gray_test(split, table.id % 2), expected.to_numpy())
    with pytest.raises(ol.InputError, match="from time zero in one group"):
        ol.gray_test(split, table.entry > 0)


def test_restricted_mean_has_the_sandwich_error_with_sampling_weights(tmp_path):
    y = ol.Outcome([2, 3, 5, 6, 8, 9], [1, 0, 1, 1, 0, 1])
    weight = np.array([0.5, 2.5, 1.5, 0.8, 3.2, 1.2])
    ol.KaplanMeier().fit(y, sample_weight=weight).save(tmp_path / "curve")
    assert_close(ol.load(tmp_path / "curve").restricted_mean_se(8.5), 0.8379426)
    assert_close(
        ol.KaplanMeier(robust=True).fit(y, sample_weight=np.round(10 * weight)).restricted_mean_se(8.5), 0.8379426
    )


@pytest.mark.parametrize("until", [0.5, 150, 292, 1000])
def test_restricted_mean_error_sums_influences_by_subject(until):
    table, y = read_cgd()
    rows = (table.id <= 25).to_numpy()
    weight = np.random.default_rng(0).uniform(0.5, 3, rows.sum())

    def compute_area(weight):
        curve = ol.KaplanMeier().fit(y[rows], sample_weight=weight)
        edges = np.r_[0, np.minimum(np.unique(y.time), until), until]
        return curve.survival(edges[:-1]) @ np.diff(edges)

    expected = compute_sandwich_se(compute_area, weight, table.id[rows].to_numpy())
    assert_close(ol.KaplanMeier().fit(y[rows], sample_weight=weight).restricted_mean_se(until), expected)


def test_aalen_johansen_sums_influences_by_subject():
    table = build_split_study()
    y = ol.Outcome.competing(table.time, table.cause, entry=table.entry, subject=table.id)

    def summarize_curve(weight):
        return ol.AalenJohansen().fit(y, sample_weight=weight).summary([4, 7, 11])

    expected = compute_sandwich_se(
        lambda weight: summarize_curve(weight)[["survival", "incidence_1", "incidence_2"]].to_numpy(),
        table.weight.to_numpy(),
        table.id.to_numpy(),
    )
    assert_close(summarize_curve(table.weight)[["se", "se_1", "se_2"]].to_numpy().ravel(), expected)


@pytest.mark.parametrize("weights", ["rep(1, 120)", "1 + id %% 3 / 2"])
def test_aalen_johansen_on_split_rows_equals_r(tmp_path, weights):
    table = build_split_study()
    table.loc[table.groupby("id").entry.idxmin(), "entry"] = 0
    table.to_csv(tmp_path / "study.csv")
    setup = f"d$w <- with(d, {weights}); f <- survfit(Surv(entry, time, factor(cause)) ~ 1, d, id = id, weights = w)"
    r = evaluate_in_r(tmp_path / "study.csv", setup, weight="d$w", se="summary(f, times = c(4, 7, 11))$std.err[, 2:3]")
    y = ol.Outcome.competing(table.time, table.cause, entry=table.entry, subject=table.id)
    summary = ol.AalenJohansen().fit(y, sample_weight=r["weight"]).summary([4, 7, 11])
    assert_close(summary[["se_1", "se_2"]].to_numpy().ravel(), r["se"])


def test_turnbull_has_the_sandwich_error_with_sampling_weights():
    """With visits at times 1 to 3 and no missed visit, the curve at each is a weighted proportion."""
    rng = np.random.default_rng(0)
    lower = rng.integers(0, 4, 50)
    weight = np.where(lower == 0, 0.5, 6.5)
    curve = ol.Turnbull().fit(ol.Outcome.interval(lower, np.where(lower < 3, lower + 1, np.inf)), sample_weight=weight)
    is_alive = lower[:, None] >= [1, 2, 3]
    deviations = weight[:, None] * (is_alive - weight @ is_alive / weight.sum())
    assert_close(curve.summary([1, 2, 3])["se"], np.linalg.norm(deviations, axis=0) / weight.sum(), 1e-4)


@pytest.mark.parametrize("weight", [None, [0.5, 1, 2, 1.5]])
@pytest.mark.parametrize("estimator", [ol.KaplanMeier, ol.Turnbull, ol.AalenJohansen])
def test_a_curve_at_zero_has_no_error_or_limits(estimator, weight):
    build_outcome = ol.Outcome.competing if estimator is ol.AalenJohansen else ol.Outcome
    curve = estimator().fit(build_outcome([1, 2, 3, 4], [1, 0, 1, 1]), sample_weight=weight)
    summary = curve.summary([3, 4, 5])
    assert_close(
        summary[["survival", "se"]].iloc[0], [0.375, 0.286411] if weight is None else [0.3857143, 0.3119146], 1e-4
    )
    assert (summary["survival"].iloc[1:] == 0).all()
    assert summary.filter(regex="^se|^ci_").isna().to_numpy().T.tolist() == [[False, True, True]] * (
        6 if estimator is ol.AalenJohansen else 3
    )
    assert np.isnan(curve.predict_survival_interval(None, [4])).all()


def test_turnbull_has_limits_inside_its_last_interval():
    row = ol.Turnbull().fit(ol.Outcome.interval([0, 1, 2, 2], [1, 2, 4, 4])).summary([3]).iloc[0]
    assert row["ci_lower"] == 0 < row["survival"] < row["ci_upper"] < 1


def test_plot_counts_a_split_subject_once_and_keeps_the_last_band():
    y = ol.Outcome([2, 5, 2, 4, 3], [0, 1, 0, 1, 1], entry=[0, 2, 0, 2, 0], subject=[1, 1, 2, 2, 3])
    ax = ol.plots.kaplan_meier(y)
    assert [text.get_text() for text in ax.texts if text.get_text().isdecimal()] == list("333321")
    assert ax.collections[0].get_paths()[0].vertices[:, 0].max() == 5
    plt.close(ax.figure)


def test_plot_takes_every_groups_weights_as_sampling_weights():
    y = ol.Outcome([1, 2, 3, 4] * 2, [1, 0, 1, 0] * 2)
    ax = ol.plots.kaplan_meier(y, np.repeat(["a", "b"], 4), sample_weight=np.repeat([20, 33.3], 4))
    assert_close(*(band.get_paths()[0].vertices for band in ax.collections))
    plt.close(ax.figure)
