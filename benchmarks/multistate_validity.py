"""`MultiStateCox` in simulated illness-death studies: its coefficients, and its intervals for state probabilities."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import outlast as ol

from . import simulation
from .reporting import print_header, print_row
from .validity import JACKKNIFE_BATCH_COUNT, estimate_calibration

TRANSITIONS = ("entry -> ill", "entry -> dead", "ill -> dead")
STATES = ("entry", "ill", "dead")
BANDS = simulation.BANDS | {"baseline": (0.9, 1.1)}
COVERAGE_BAND = (0.93, 0.97)
TEST_SUBJECT_COUNT = 300
INTERVAL_SUBJECT_COUNT = 30
QUADRATURE_POINT_COUNT = 2000


@dataclass(frozen=True)
class Setting:
    """Each transition has its own random coefficients, of which half are zero, unless the two deaths share them."""

    subject_count: int = 400
    width: int = 100
    signals: tuple = (1.0, 1.0, 1.0)
    rates: tuple = (1.0, 0.5, 1.0)
    shapes: tuple = (1.0, 1.0, 1.0)
    follow_up: float = 8.0
    times: tuple = (0.3, 0.8, 1.5)
    clock: str = "forward"
    correlation: float = 0.0
    is_shared: bool = False

    def draw_covariates(self, count, rng):
        """With `correlation`, neighbouring columns are correlated, and every other one is binary."""
        X = rng.standard_normal((count, self.width))
        if self.correlation:
            for column in range(1, self.width):
                X[:, column] = self.correlation * X[:, column - 1] + np.sqrt(1 - self.correlation**2) * X[:, column]
            X[:, ::2] = np.sign(X[:, ::2])
        return X

    def draw_coefficients(self, rng):
        is_nonzero = rng.permuted(np.tile(np.arange(self.width) % 2, (3, 1)), axis=1)
        coef = rng.standard_normal((3, self.width)) * is_nonzero
        spreads = (self.draw_covariates(5000, rng) @ coef.T).std(axis=0)
        coef *= (self.signals / spreads)[:, None]
        return coef[[0, 1, 1]] if self.is_shared else coef

    def draw_study(self, count, coef, rng):
        options = {"rates": self.rates, "shapes": self.shapes, "clock": self.clock, "follow_up": self.follow_up}
        return ol.simulate.illness_death_study(self.draw_covariates(count, rng), coef, **options, random_state=rng)

    def compute_baseline(self, transition, times):
        return (self.rates[transition] * np.asarray(times)) ** self.shapes[transition]

    def compute_true_probabilities(self, eta):
        """Return subjects by times by states, by the midpoint rule over the time of falling ill."""
        risks, result = np.exp(eta)[:, :, None], np.empty((len(eta), len(self.times), 3))
        for index, time in enumerate(self.times):
            edges = time * np.sin(np.linspace(0, np.pi / 2, QUADRATURE_POINT_COUNT + 1)) ** 2
            illness, death = (risks[:, k] * self.compute_baseline(k, edges) for k in (0, 1))
            healthy, onsets = np.exp(-illness - death), (edges[1:] + edges[:-1]) / 2
            entries = -np.diff(healthy) * np.diff(illness) / np.diff(illness + death)
            if self.clock == "reset":
                hazard = self.compute_baseline(2, time - onsets)
            else:
                hazard = self.compute_baseline(2, time) - self.compute_baseline(2, onsets)
            ill = np.sum(entries * np.exp(-risks[:, 2] * hazard), axis=1)
            result[:, index] = np.column_stack([healthy[:, -1], ill, 1 - healthy[:, -1] - ill])
        return result


SETTINGS = frozendict(
    {
        "N = 400, p = 100": Setting(),
        "restarting clock": Setting(clock="reset", shapes=(1.3, 1.0, 0.7)),
        "correlated, binary, weak": Setting(signals=(0.7, 0.5, 0.7), correlation=0.6, shapes=(0.8, 1.4, 1.2)),
        "shared deaths": Setting(is_shared=True),
        "N = 200, p = 50": Setting(200, 50),
        "rare direct death, censored": Setting(rates=(1.0, 0.15, 0.7), follow_up=4.0),
        "p = 5": Setting(width=5),
    }
)


class StudyResult(NamedTuple):
    """`metrics` and `tests` have an entry for each transition; a test is new subjects' risk scores and outcome."""

    metrics: list
    tests: list
    coverage: dict


def extract_test(setting, transition, risks, y):
    rows = y.from_state == (transition == 2)
    entry, time = y.entry[rows], y.time[rows]
    if setting.clock == "reset":
        entry, time = 0 * entry, time - entry
    return risks[rows, transition], ol.Outcome(time, y.to_state[rows] == min(transition + 1, 2), entry=entry)


def measure_transition(setting, model, transition, coef, test_y):
    summary, parameters = model.summary(part=TRANSITIONS[transition]), model.model_.parameters
    metrics = simulation.compute_metrics(coef, summary["coef"], summary["p"], *simulation.compute_log_limits(summary))
    # The growth of the cumulative hazard between two quartiles. Few subjects are ill before the first.
    times = np.quantile(test_y.time[test_y.event], [0.25, 0.75])
    fitted = np.diff(parameters.grids[transition].sum_steps(parameters.baselines[transition].steps, times))
    truth = np.diff(setting.compute_baseline(transition, times)) * np.exp(model.model_.columns.centre @ coef)
    return metrics | {"baseline": (fitted / truth).item(), "events": model.model_.parts[transition].event_count}


def measure_coverage(setting, model, X, coef):
    """Return the share of covered probabilities by state, and for the riskiest fifth and the average subject."""
    X = np.vstack([X, np.zeros(setting.width)])
    truth = setting.compute_true_probabilities(X @ coef.T)
    lower, upper = model.predict_state_interval(X, setting.times)
    is_covered = (lower <= truth + 1e-12) & (truth - 1e-12 <= upper)
    riskiest = np.argsort(truth[:-1, 1, 2])[-len(X) // 5 :]
    shares = dict(zip(STATES, is_covered[:-1].mean(axis=(0, 1)), strict=True))
    shares |= {"riskiest fifth": is_covered[riskiest].mean(), "average subject": is_covered[-1].mean()}
    return {f"coverage, {name}": share for name, share in shares.items()} | {"width": np.mean((upper - lower)[:-1])}


def run_study(name, index, seed):
    setting, rng = SETTINGS[name], np.random.default_rng([seed, zlib.crc32(name.encode()), index])
    coef = setting.draw_coefficients(rng)
    X, y = setting.draw_study(setting.subject_count, coef, rng)
    test_X, test_y = setting.draw_study(TEST_SUBJECT_COUNT, coef, rng)
    model = ol.MultiStateCox(clock=setting.clock, shared="* -> dead" if setting.is_shared else None).fit(X, y)
    risks = model.predict(test_X)
    tests = [extract_test(setting, k, risks, test_y) for k in range(3)]
    metrics = [measure_transition(setting, model, k, coef[k], tests[k][1]) for k in range(3)]
    return StudyResult(metrics, tests, measure_coverage(setting, model, test_X[:INTERVAL_SUBJECT_COUNT], coef))


def run(options, checker):
    study_count = max(options.study_count or 200, JACKKNIFE_BATCH_COUNT)
    coverages = {}
    print_header("setting", "transition", "events", *BANDS)
    for name, _ in options.select_items(SETTINGS):
        results = simulation.run_studies(run_study, study_count, options.seed, name)
        coverages[name] = simulation.summarize_metrics(result.coverage for result in results)
        for k, transition in enumerate(TRANSITIONS):
            estimates = simulation.summarize_metrics(result.metrics[k] for result in results)
            estimates["calibration"] = estimate_calibration(*zip(*(result.tests[k] for result in results), strict=True))
            cells = simulation.check_estimates(estimates, BANDS, checker)
            print_row("" if k else name, transition, f"{estimates['events'][0]:.0f}", *cells)
    print()
    bands = {f"coverage, {name}": COVERAGE_BAND for name in (*STATES, "riskiest fifth", "average subject")}
    print_header("setting", *bands, "mean width")
    for name, estimates in coverages.items():
        print_row(name, *simulation.check_estimates(estimates, bands, checker), f"{estimates['width'][0]:.2f}")
