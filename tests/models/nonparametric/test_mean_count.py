"""The mean cumulative count, its test, and the manual's Cox recipes, against R and numerical derivatives."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from support import TABLE_A, assert_close, evaluate_in_r

import outlast as ol
from outlast.data.recurrent_events import read_recurrent_events
from outlast.data.risk_sets import RiskSets
from outlast.models.nonparametric.count_comparison import _compute_score_influence

TIMES = [3, 6, 9, 12]


def simulate_rows(seed, subject_count=40):
    """Return shuffled rows with ties, delayed entry, deaths, clusters, and weights that change within a subject."""
    rng = np.random.default_rng(seed)
    rows = []
    for subject in range(subject_count):
        entry = rng.integers(3) * (subject % 2)
        bounds = np.unique([entry, *rng.integers(entry + 1, 15, rng.integers(1, 6))])
        for start, stop in pairwise(bounds):
            died = stop == bounds[-1] and rng.random() < 0.5
            rows.append((subject, start, stop, rng.random() < 0.7, died, subject % 3, subject // 4, subject % 2))
    table = pd.DataFrame(rows, columns=["id", "start", "stop", "event", "died", "arm", "family", "site"])
    return table.assign(weight=rng.uniform(0.5, 2, len(table))).sample(frac=1, random_state=seed)


def build_outcome(rows):
    return ol.Outcome(rows["stop"], rows["event"], entry=rows["start"], subject=rows["id"])


def compute_steps(rows, weight):
    """Return the weight at risk and the step of the mean count at the times 1 to 14, from their definitions."""
    times = np.arange(1, 15)[:, None]
    start, stop, event, died = (rows[name].to_numpy() for name in ("start", "stop", "event", "died"))
    at_risk = ((start < times) & (times <= stop)) @ weight
    counted, deaths = (((stop == times) & mask) @ weight / np.maximum(at_risk, 1e-300) for mask in (event, died))
    return at_risk, np.r_[1, np.cumprod(1 - deaths)[:-1]] * counted


def compute_influence(function, rows, unit):
    """Return units by outputs: the numerical derivative of `function` in the logarithm of each unit's weights."""
    weight = rows["weight"].to_numpy()
    changes = [1e-6 * weight * (rows[unit] == code).to_numpy() for code in rows[unit].unique()]
    return np.array([function(weight + change) - function(weight - change) for change in changes]) / 2e-6


def test_curve_and_test_equal_r(tmp_path):
    rows = simulate_rows(0)
    rows.astype({"event": int}).to_csv(tmp_path / "rows.csv")
    expected = evaluate_in_r(
        tmp_path / "rows.csv",
        """
        d <- d[order(d$id, d$start), ]
        fit <- function(w) survfit(Surv(start, stop, event) ~ 1, d, id = id, weights = w, robust = TRUE)
        curve <- function(f) cbind(f$cumhaz, f$std.chaz)[f$n.event > 0, ]
        test <- coxph(Surv(start, stop, event) ~ factor(arm) + strata(site), d, weights = weight, cluster = id,
                      ties = "breslow")
        """,
        plain="curve(fit(rep(1, nrow(d))))",
        weighted="curve(fit(d$weight))",
        test="test$rscore",
    )
    y = build_outcome(rows)
    for name, weight in (("plain", None), ("weighted", rows["weight"])):
        table = ol.MeanCumulativeCount().fit(y, sample_weight=weight).summary()
        assert_close(table[["mean_count", "se"]].to_numpy().ravel(), expected[name])
    result = ol.compare_mean_counts(y, rows["arm"], rows["site"], sample_weight=rows["weight"])
    assert result.df == 2
    assert_close(result.statistic, expected["test"][0])


@pytest.mark.parametrize("unit", ["id", "family"])
def test_terminal_event_variance_equals_numerical_jackknife(unit):
    rows = simulate_rows(1)
    options = {"terminal": rows["died"], "sample_weight": rows["weight"], "cluster": rows[unit]}

    def compute_mean(weight, selected=slice(None)):
        return np.cumsum(compute_steps(rows[selected], weight[selected])[1])[np.subtract(TIMES, 1)]

    table = ol.MeanCumulativeCount().fit(build_outcome(rows), **options).summary(TIMES)
    assert_close(table["mean_count"], compute_mean(rows["weight"].to_numpy()))
    assert_close(table["se"], np.linalg.norm(compute_influence(compute_mean, rows, unit), axis=0))

    def compute_difference(weight):
        return compute_mean(weight, rows["arm"] == 0) - compute_mean(weight, rows["arm"] == 2)

    estimates = ol.compare_mean_counts(build_outcome(rows), rows["arm"], times=TIMES, reference=2, **options).estimates
    differences = estimates.query("estimand == 'mean_count_difference' and level == '0'")
    assert_close(differences["estimate"], compute_difference(rows["weight"].to_numpy()))
    assert_close(differences["se"], np.linalg.norm(compute_influence(compute_difference, rows, unit), axis=0))


def test_terminal_event_score_has_the_jackknife_variance_when_curves_are_equal():
    """The groups have the same rows, with other weights and clusters, so the null hypothesis holds in the sample."""

    first = simulate_rows(2).assign(arm=0)
    rows = pd.concat(
        [first, first.assign(arm=1, id=first["id"] + 40, weight=2 * first["weight"], family=first["id"] % 7)]
    )

    def compute_score(weight):
        (n0, steps0), (n1, steps1) = (
            compute_steps(rows[mask], weight[mask]) for mask in (rows["arm"] == 0, rows["arm"] == 1)
        )
        return np.sum(n0 * n1 / (n0 + n1) * (steps0 - steps1))

    data = read_recurrent_events(build_outcome(rows), None, rows["died"], rows["weight"], rows["family"])
    influence = _compute_score_influence(data, RiskSets(data.y, weight=data.weight), rows["arm"].to_numpy(), 2)[:, 0]
    expected = np.linalg.norm(compute_influence(compute_score, rows, "family"))
    assert_close(np.linalg.norm(influence) * data.weight[data.y.event].mean(), expected)


def test_every_form_of_outcome_gives_one_curve_and_splitting_rows_changes_nothing():
    rows = simulate_rows(3)
    rows["event"] &= ~rows["died"]
    expected = ol.MeanCumulativeCount().fit(build_outcome(rows), terminal=rows["died"]).summary(TIMES)
    middle = (rows["start"] + rows["stop"]) / 2
    rows = pd.concat([rows.assign(stop=middle, event=False, died=False), rows.assign(start=middle)])
    status = np.select([rows["died"], rows["event"]], ["death", "infection"], "censored")
    for y in (
        ol.Outcome.competing(rows["stop"], status, entry=rows["start"], subject=rows["id"], censored_value="censored"),
        ol.Outcome.from_transitions(rows["id"], rows["start"], rows["stop"], status),
    ):
        model = ol.MeanCumulativeCount().fit(y)
        assert_close(model.summary(TIMES), expected)
        assert "Counted: 'infection'. Terminal, with no events after: 'death'." in model.notes_


def test_count_of_a_terminal_cause_is_its_cumulative_incidence():
    rng = np.random.default_rng(0)
    y = ol.Outcome.competing(rng.integers(1, 15, 80), rng.integers(0, 3, 80))
    table = ol.MeanCumulativeCount().fit(y, event=1, terminal=[1, 2]).summary(TIMES)
    assert_close(table[["mean_count", "se"]], ol.AalenJohansen().fit(y).incidence_summary(1, TIMES).iloc[:, :2])


def test_saved_file_has_the_curve_and_no_ids(tmp_path):
    rows = simulate_rows(4).assign(id=lambda table: "patient-" + table["id"].astype(str))
    model = ol.MeanCumulativeCount("linear").fit(build_outcome(rows), terminal=rows["died"])
    model.save(tmp_path / "curve")
    restored = ol.load(tmp_path / "curve")
    assert repr(restored.summary()) == repr(model.summary())
    assert len(restored.model_.steps) == rows["stop"][rows["event"]].nunique()
    assert "patient-" not in repr(restored.model_) + restored._repr_html_()
    with pytest.raises(ol.InputError, match="fewer than 5 subjects"):
        ol.MeanCumulativeCount().fit(build_outcome(simulate_rows(4, 4))).save(tmp_path / "curve")


def test_plot_draws_each_group_with_its_numbers_at_risk():
    rows = simulate_rows(5)
    ax = ol.plots.mean_count(build_outcome(rows), rows["arm"], terminal=rows["died"])
    for line, (_, group) in zip(ax.lines, rows.groupby("arm"), strict=True):
        curve = ol.MeanCumulativeCount().fit(build_outcome(group), terminal=group["died"])
        assert_close(line.get_ydata(), curve.mean_count(line.get_xdata()))
    assert "At risk" in [text.get_text() for text in ax.texts]


def test_no_events_and_no_survivors():
    rows = simulate_rows(6).assign(event=False)
    assert not ol.MeanCumulativeCount().fit(build_outcome(rows)).summary(TIMES).to_numpy().any()
    with pytest.warns(ol.OutlastWarning, match="before later subjects enter"):
        ol.MeanCumulativeCount().fit(ol.Outcome([1, 3], [0, 1], entry=[0, 2], subject=[1, 2]), terminal=[1, 0])


def test_invalid_input():
    times = {"entry": [0, 2, 0], "subject": [1, 1, 2]}
    y, curve = ol.Outcome([2, 5, 4], [1, 0, 1], **times), ol.MeanCumulativeCount()
    for call, message in (
        (lambda: curve.fit(ol.Outcome([2, 5, 4], [1, 0, 1], entry=[0, 2, 0])), "subject="),
        (lambda: curve.fit(y, terminal=[1, 1, 0]), "after the terminal event 'terminal' in rows 1 and 2"),
        (lambda: curve.fit(ol.Outcome([2, 5, 4], [1, 0, 1]), cluster=[1, 1, 2]), "no entry times"),
        (lambda: curve.fit(y, terminal="death"), "one kind of event"),
        (lambda: curve.fit(ol.Outcome.competing([2, 5, 4], [1, 2, 3], **times)), "Say which preclude"),
        (lambda: curve.fit(ol.Outcome.competing([2, 5, 4], [1, 2, 0], **times), terminal=7), "unknown state '7'"),
        (lambda: ol.compare_mean_counts(y, ["a", "b", "b"], terminal=[0, 1, 0]), "changes within a subject"),
        (lambda: ol.compare_mean_counts(y, ["a", "b", "b"], times=[5]), "past the follow-up of groups = a"),
    ):
        with pytest.raises(ol.InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("setup", "covariates"),
    [
        (
            "d <- with(cgd, data.frame(id, start = tstart, stop = tstop, event = status, x = unclass(treat), age))",
            "x + age",
        ),
        ("d <- bladder2", "rx + size + number"),
    ],
)
def test_andersen_gill_and_prentice_williams_peterson_recipes_equal_r(setup, covariates, tmp_path):
    expected = evaluate_in_r(
        TABLE_A,
        f"""
        {setup}; write.csv(d, r"({tmp_path / "rows.csv"})")
        d$k <- pmin(ave(d$event, d$id, FUN = cumsum) - d$event, 3)
        fit <- function(model) coef(summary(model))[, c("coef", "robust se")]
        """,
        gill=f"fit(coxph(Surv(start, stop, event) ~ {covariates}, d, cluster = id))",
        total=f"fit(coxph(Surv(start, stop, event) ~ {covariates} + strata(k), d, cluster = id))",
        gap=f"fit(coxph(Surv(stop - start, event) ~ {covariates} + strata(k), d, cluster = id))",
    )
    table = pd.read_csv(tmp_path / "rows.csv")
    subjects = table.groupby("id").last()[["stop", *covariates.split(" + ")]]
    events = table.query("event == 1")[["id", "stop"]]
    rows = ol.build_start_stop_rows(subjects, None, events, event_time="stop", outcomes="episode", counts="episode")
    X, y = rows.split_outcome()
    strata = X.pop("episode_count").clip(upper=3)
    gap_y = ol.Outcome(rows["stop"] - rows["start"], rows["event"])
    for name, outcome, roles in (
        ("gill", y, {}),
        ("total", y, {"strata": strata}),
        ("gap", gap_y, {"strata": strata, "cluster": rows["id"]}),
    ):
        summary = ol.Cox(correction=None).fit(X, outcome, **roles).summary()
        assert_close(summary[["coef", "se"]].to_numpy().ravel(), expected[name])
