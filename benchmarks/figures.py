"""Redraw the figures of the replica theory for the manual: theory as lines, and simulation as points."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import outlast as ol
from outlast.plots import style
from outlast.simulate import regression_outcome

from .reporting import print_header, print_row

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs"
ROW_COUNT = 400
CELL_COUNT = 60_000  # ridge studies keep N p fixed
KAPPA, WIDTH, ZETA = "Slope, \N{GREEK SMALL LETTER KAPPA}", "Width, v", "Covariates per patient, p/N"


def simulate_fit(family, zeta, signal, rng, row_count=ROW_COUNT, censoring=0.0, eta=0.0, correlation=0.0):
    """Return an uncorrected fit to simulated data, with its kappa and v."""
    column_count = 2 * round(zeta * row_count / 2)
    spectrum = np.resize([1 + correlation, 1 - correlation], column_count)
    components = rng.standard_normal((row_count, column_count)) * np.sqrt(spectrum)
    truth = rng.standard_normal(column_count)
    truth *= signal / np.sqrt(spectrum @ truth**2)
    rotation = np.kron(np.eye(column_count // 2), [[1, 1], [1, -1]]) / np.sqrt(2)  # gives correlated pairs
    X, risk = components @ rotation, components @ truth
    if family == "cox":
        time = rng.exponential(np.exp(-risk))
        end = np.quantile(time, 1 - censoring)
        penalty = {"alpha": 2 * eta * column_count / row_count} if eta else {"penalty": None}
        model = ol.Cox(correction=None, **penalty).fit(X, ol.Outcome(np.minimum(time, end), time <= end))
    else:
        estimator = {"logistic": ol.Logistic, "linear": ol.Linear}[family](correction=None)
        model = estimator.fit(X, regression_outcome(family, risk, random_state=rng))
    coef = rotation @ model.coef_
    kappa = spectrum @ (truth * coef) / signal**2
    return model, kappa, np.sqrt(spectrum @ (coef - kappa * truth) ** 2)


class ComparisonFigure:
    """A figure of two panels, which records each point's relative deviation from the theory."""

    def __init__(self, left, right, xlabels=(ZETA, ZETA)):
        self.figure = Figure(figsize=(8, 3.1), dpi=90, layout="constrained")
        self.deviations = []
        self.panels = [style.prepare_axes(ax) for ax in self.figure.subplots(1, 2)]
        for ax, xlabel, ylabel in zip(self.panels, xlabels, (left, right), strict=True):
            ax.set(xlabel=xlabel, ylabel=ylabel)

    def plot_means(self, panel, colour, x, samples, expected):
        """`samples` has a row of studies for each x."""
        mean, error = np.mean(samples, axis=1), np.std(samples, axis=1, ddof=1) / np.sqrt(np.shape(samples)[1])
        self.panels[panel].errorbar(x, mean, 2 * error, fmt="o", color=style.COLOURS[colour], markersize=4, linewidth=1)
        self.deviations += list(zip(mean / expected - 1, error / expected, strict=True))

    def plot_kappa_and_v(self, colour, label, family, signal, zetas, rng, study_count, **settings):
        correlation = settings.get("correlation", 0.0)
        theory_options = {name: value for name, value in settings.items() if name != "correlation"}

        def solve_theory(zetas):
            solutions = [
                ol.replica.solve(family, zeta, signal, spectrum=[1 - correlation, 1 + correlation], **theory_options)
                for zeta in zetas
            ]
            return np.array([(solution.kappa, solution.v) for solution in solutions]).T

        row_counts = [round(np.sqrt(CELL_COUNT / zeta)) if "eta" in settings else ROW_COUNT for zeta in zetas]
        samples = [
            [simulate_fit(family, z, signal, rng, n, **settings)[1:] for _ in range(study_count)]
            for z, n in zip(zetas, row_counts, strict=True)
        ]
        grid = np.linspace(0.005, 1.04 * zetas[-1], 40)
        for panel, (curve, expected) in enumerate(zip(solve_theory(grid), solve_theory(zetas), strict=True)):
            self.panels[panel].plot(grid, curve, color=style.COLOURS[colour], label=label)
            self.plot_means(panel, colour, zetas, np.array(samples)[:, :, panel], expected)


def plot_cox(rng, study_count):
    chart = ComparisonFigure(KAPPA, WIDTH)
    grid = np.linspace(0.005, 0.52, 30)
    chart.plot_kappa_and_v(0, "No censoring", "cox", 0.5, [0.1, 0.2, 0.3, 0.4, 0.5], rng, study_count)
    chart.plot_kappa_and_v(1, "Half censored", "cox", 0.5, [0.1, 0.2, 0.3, 0.4], rng, study_count, censoring=0.5)
    power = [ol.replica.solve("cox", zeta, 0.5, baseline="power") for zeta in grid]
    for ax, name in zip(chart.panels, ("kappa", "v"), strict=True):
        ax.plot(
            grid, [getattr(solution, name) for solution in power], "--", color=style.GREY, label="Power-law baseline"
        )
    return chart


def plot_baseline(rng, study_count):
    chart = ComparisonFigure("Breslow's estimate", "Corrected / true", ["True cumulative hazard"] * 2)
    hazards = np.array([0.05, 0.15, 0.4, 1.0, 2.0])
    grid = np.geomspace(0.03, 2.6, 40)
    for colour, zeta in enumerate((0.1, 0.3, 0.5)):
        true, fitted = np.log(ol.replica.solve("cox", zeta, 0.5).baseline)
        samples = []
        for _ in range(study_count):
            study = ol.simulate.cox_study(ROW_COUNT, round(zeta * ROW_COUNT), signal=0.5, censoring=0, random_state=rng)
            times = hazards * np.exp(-np.mean(study.X @ study.coef))
            models = (ol.Cox(correction=correction).fit(study.X, study.y) for correction in (None, "auto"))
            samples.append([model.baseline_cumulative_hazard(times) for model in models])
        curve, expected = (np.exp(np.interp(np.log(x), true, fitted)) for x in (grid, hazards))
        chart.panels[0].plot(grid, curve, color=style.COLOURS[colour], label=f"p/N = {zeta}")
        chart.plot_means(0, colour, hazards, np.array(samples)[:, 0].T, expected)
        chart.plot_means(1, colour, hazards * 1.07 ** (colour - 1), (np.array(samples)[:, 1] / hazards).T, 1.0)
    chart.panels[0].plot(grid, grid, color=style.GREY, linewidth=0.8, label="Truth")
    chart.panels[0].set(xscale="log", yscale="log")
    chart.panels[1].axhline(1, color=style.GREY, linewidth=0.8)
    chart.panels[1].set(xscale="log", ylim=(0.5, 1.5))
    return chart


def plot_ridge(rng, study_count):
    chart = ComparisonFigure(KAPPA, WIDTH)
    zetas = [0.2, 0.5, 1.0, 1.5, 2.0, 3.0]
    chart.plot_kappa_and_v(0, "Independent", "cox", 1.0, zetas, rng, study_count, eta=0.025)
    chart.plot_kappa_and_v(1, "Pairs correlated 0.8", "cox", 1.0, zetas, rng, study_count, eta=0.025, correlation=0.8)
    return chart


def plot_unbiased(rng, study_count):
    chart = ComparisonFigure("Unbiased \N{GREEK SMALL LETTER ETA}", f"{KAPPA}, at that penalty")
    zetas = [0.25, 0.5, 1.0, 1.5, 2.0]
    for colour, (label, correlation) in enumerate((("Independent", 0.0), ("Pairs correlated 0.8", 0.8))):
        grid = np.union1d(np.linspace(0.05, 2.1, 12), zetas)
        etas = [ol.replica.unbiased_eta("cox", zeta, 1.0, [1 - correlation, 1 + correlation]) for zeta in grid]
        chart.panels[0].plot(grid, etas, color=style.COLOURS[colour], label=label)
        settings = [
            {"row_count": round(np.sqrt(CELL_COUNT / z)), "eta": np.interp(z, grid, etas), "correlation": correlation}
            for z in zetas
        ]
        samples = [
            [simulate_fit("cox", z, 1.0, rng, **options)[1] for _ in range(study_count)]
            for z, options in zip(zetas, settings, strict=True)
        ]
        chart.plot_means(1, colour, np.add(zetas, 0.03 * colour), samples, 1.0)
    chart.panels[1].axhline(1, color=style.GREY, linewidth=0.8)
    chart.panels[1].set_ylim(0.7, 1.3)
    return chart


def plot_linear_and_logistic(rng, study_count):
    chart = ComparisonFigure(KAPPA, WIDTH)
    zetas, grid = np.array([0.1, 0.25, 0.4, 0.55, 0.7]), np.linspace(0.005, 0.73, 30)
    chart.plot_kappa_and_v(0, "Logistic", "logistic", 1.0, [0.05, 0.1, 0.2, 0.3], rng, study_count)
    chart.plot_kappa_and_v(1, "Linear", "linear", 1.0, zetas, rng, study_count)
    curve, expected = ([ol.replica.solve("linear", zeta).noise for zeta in x] for x in (grid, zetas))
    fits = [[simulate_fit("linear", zeta, 1.0, rng)[0] for _ in range(study_count)] for zeta in zetas]
    noise = [[np.exp(-fit.log_likelihood_ / ROW_COUNT) / np.sqrt(2 * np.pi * np.e) for fit in row] for row in fits]
    chart.panels[0].plot(grid, curve, color=style.COLOURS[2], label="Linear: fitted / true noise")
    chart.plot_means(0, 2, zetas, noise, np.array(expected))
    return chart


def run(options, checker):
    """A point misses if it is more than 5% and three standard errors from its line."""
    print_header("figure", "points", "median distance from the theory", "largest")
    for index, plot in enumerate((plot_cox, plot_baseline, plot_ridge, plot_unbiased, plot_linear_and_logistic)):
        name = f"theory-{plot.__name__.removeprefix('plot_').replace('_', '-')}.png"
        if not options.is_selected(name):
            continue
        with warnings.catch_warnings(action="ignore", category=ol.OutlastWarning):
            chart = plot(np.random.default_rng([index, options.seed]), options.study_count or 30)
        chart.figure.legend(
            *chart.panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
        )
        chart.figure.savefig(OUTPUT_DIRECTORY / name, metadata={"Software": None}, pil_kwargs={"optimize": True})
        deviation, error = np.abs(chart.deviations).T
        is_met = not ((deviation > 0.05) & (deviation > 3 * error)).any()
        largest = checker.check(f"{deviation.max():.1%} ±{100 * error[deviation.argmax()]:.1f}", is_met)
        print_row(name, len(deviation), f"{np.median(deviation):.1%}", largest)
