"""The spike-and-slab tests in every family, and with strata, weights, entry, clusters and missing values.

--only is matched against "model: design: effects".
"""

from itertools import product

import numpy as np
import pandas as pd
from scipy.special import log_ndtr, logit, ndtr

import outlast as ol

from .reporting import print_header, print_row
from .simulation import compute_log_limits, run_studies
from .spike_slab import CENSORING_RATE, SIGNAL, TEST_BANDS, check_tests, measure_tests

ROW_COUNT = 240
WIDTH = 600
CLUSTER_SIZE = 4
CLUSTER_CORRELATION = 0.5  # of each covariate, and of the outcome's latent noise
TREATMENT_EFFECT = 0.5
SETTINGS = {
    "Cox": ("plain", "strata", "pairs", "entry", "sampling weights", "clusters", "missing", "rare", "narrow"),
    "CauseSpecificCox": ("plain",),
    "Parametric": ("plain", "lognormal"),
    "FineGray": ("plain",),
    "Logistic": ("plain", "sampling weights", "clusters", "rare", "narrow"),
    "Linear": ("plain", "sampling weights", "clusters", "narrow"),
    "Ordinal": ("plain",),
    "Poisson": ("plain", "overdispersed"),
}


def simulate_survival(model_name, design, risk, noise, rng):
    """Return the outcome and the arguments of `fit` that go with it."""
    row_count, roles = len(risk), {}
    if design in ("strata", "pairs"):
        roles["strata"] = np.arange(row_count) // (2 if design == "pairs" else row_count // 4)
        risk = risk + rng.standard_normal(row_count)[roles["strata"]]
    entry = rng.uniform(0, 0.5, row_count) if design == "entry" else 0.0
    time, end = -log_ndtr(noise) * np.exp(-risk), rng.exponential(1 / CENSORING_RATE, row_count)
    if design == "lognormal":
        time = np.exp(noise - risk)
    if model_name == "CauseSpecificCox":
        other = rng.exponential(2.0, row_count)
        times = np.array([end, time, other])
        return ol.Outcome.competing(times.min(axis=0), times.argmin(axis=0)), roles
    if model_name == "FineGray":  # the subdistribution hazard is proportional
        uniform, share = ndtr(noise), 1 - 0.3 ** np.exp(risk)
        is_first = uniform < share
        time = np.where(is_first, -np.log1p(-np.minimum((1 - (1 - uniform) ** np.exp(-risk)) / 0.7, 1 - 1e-9)), time)
        return ol.Outcome.competing(np.minimum(time, 2 * end), (time <= 2 * end) * np.where(is_first, 1, 2)), roles
    return ol.Outcome(entry + np.minimum(time, end), time <= end, entry=entry if design == "entry" else None), roles


def simulate_response(model_name, design, risk, noise, rng):
    if model_name == "Linear":
        return risk + noise
    if model_name == "Poisson":
        frailty = rng.gamma(2.0, 0.5, len(risk)) if design == "overdispersed" else 1.0
        return rng.poisson(frailty * np.exp(risk))
    latent = risk + logit(ndtr(noise))
    return latent > 0.5 if model_name == "Logistic" else np.digitize(latent, [-1.5, 0.0, 1.5])


def measure_study(model_name, design, effect_count, index, seed):
    """Column 0 is a randomised treatment. A "narrow" study has a fifth as many covariates as patients."""
    rng = np.random.default_rng([index, seed, effect_count])
    row_count, width = (750, 150) if design == "narrow" else (ROW_COUNT, WIDTH)
    clusters, correlation = np.arange(row_count) // CLUSTER_SIZE, CLUSTER_CORRELATION * (design == "clusters")

    def draw_normal(*shape):
        shared = rng.standard_normal((row_count, *shape))[clusters]
        return correlation**0.5 * shared + (1 - correlation) ** 0.5 * rng.standard_normal((row_count, *shape))

    X = draw_normal(width)
    if design == "rare":  # 3% carry each mutation
        X = (X > 1.88) / 0.1706
    X[:, 0] = rng.random(row_count) < 0.5
    coef = np.zeros(width)
    coef[1 : 1 + effect_count] = rng.choice([-1, 1], effect_count) * SIGNAL / effect_count**0.5
    coef[0] = TREATMENT_EFFECT
    risk, noise = X @ coef, draw_normal()
    if model_name in ("Cox", "CauseSpecificCox", "Parametric", "FineGray"):
        y, roles = simulate_survival(model_name, design, risk, noise, rng)
    else:
        y, roles = simulate_response(model_name, design, risk, noise, rng), {}
    options = {"randomized": [0]} | ({"robust": True} if design == "sampling weights" else {})
    roles |= {
        "sampling weights": {"sample_weight": rng.lognormal(0, 0.6, row_count)},
        "clusters": {"cluster": clusters},
    }.get(design, {})
    if design == "missing":
        X[:, 1:][rng.random((row_count, width - 1)) < 0.05] = np.nan
    if design == "lognormal":
        options["distribution"] = design
    if model_name == "Ordinal":
        options["link"] = "logit"
    if model_name == "FineGray":
        options = {"cause": 1}
    model = getattr(ol, model_name)(penalty="spike-slab", **options).fit(X, y, **roles)
    summary = model.summary(part=model.parts_[0] or None).iloc[-width:]
    limits = (summary["ci_lower"], summary["ci_upper"]) if model_name == "Linear" else compute_log_limits(summary)
    if model_name == "Parametric":  # its summary has time ratios, and the true shape is 1
        coef = -coef
    metrics = measure_tests(model, coef, summary, limits)
    effects = slice(1, 1 + effect_count)
    return metrics | {
        "slope": summary["coef"].iloc[effects] @ coef[effects] / SIGNAL**2,
        "treatment": summary["coef"].iloc[0] / coef[0],
        "treatment coverage": limits[0].iloc[0] <= coef[0] <= limits[1].iloc[0],
    }


def run(options, checker):
    titles = (name.capitalize() for name in TEST_BANDS)
    print_header("Model", "Design", "Effects", "Withheld", *titles, "Slope", "Treatment / truth", "its coverage")
    for model_name, designs in SETTINGS.items():
        for design, effect_count in product(designs, (5, 100)):
            if not options.is_selected(f"{model_name}: {design}: {effect_count}"):
                continue
            arguments = model_name, design, effect_count
            studies = pd.DataFrame(run_studies(measure_study, options.study_count or 100, options.seed, *arguments))
            means = studies.mean()
            cells = f"{means['slope']:.2f}", f"{means['treatment']:.2f}", f"{means['treatment coverage']:.0%}"
            print_row(*arguments, f"{means['withheld']:.0%}", *check_tests(studies, checker), *cells)
