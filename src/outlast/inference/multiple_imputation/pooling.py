"""Pool fits over imputed tables: estimates by Rubin's rules, and predictors by averaging.

Each completed table is calibrated on its own left-out rows. A table imputed without the outcome would not do: where
missingness depends on the outcome, it attenuates the coefficients.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
from scipy.special import log_softmax, logsumexp, ndtri, stdtr

from outlast.inference.calibration import Calibration
from outlast.inference.estimates import Estimates, pool_estimates
from outlast.inference.likelihood import Inference
from outlast.inference.parameters import Parameters, pool_parameters
from outlast.inference.results import Overfitting, SparsePosterior, TestedSubset
from outlast.inference.smooth_terms import pool_smooth_terms
from outlast.numerics.arrays import Index, Matrix, Vector

MIN_SIGNAL_FRACTION = 0.1
MAX_SIGNAL_VARIANCE = 9.0  # that the grids below can resolve
_LOG_HAZARDS = np.linspace(-15, 8, 231)
_NORMAL_GRID = np.linspace(-6, 6, 61)


def compact_inference(inference: Inference) -> Inference:
    """Return `inference` with baselines that are small enough to keep for every table."""
    parameters = inference.parameters
    baselines = tuple(
        baseline.average_means(grid) if len(baseline.variance) else baseline
        for grid, baseline in zip(parameters.grids, parameters.baselines, strict=True)
    )
    mle_parameters = replace(inference.mle_parameters, grids=(), baselines=())
    return replace(inference, parameters=replace(parameters, baselines=baselines), mle_parameters=mle_parameters)


def pool_inferences(
    tables: Sequence[Inference], estimates: tuple[Estimates, ...], mle: tuple[Estimates, ...]
) -> Inference:
    """Pool `tables`. `estimates` and `mle` are already pooled, and can come from more tables."""
    tested = collect_tested(tables)
    # The assumptions name the tested coefficients, so they come from a table with the fewest.
    typical = min(tables, key=lambda table: len(_get_tested_positions(table)))
    return Inference(
        estimates=estimates,
        mle=mle,
        parameters=_match_estimates(pool_parameters([table.parameters for table in tables]), estimates),
        mle_parameters=_match_estimates(pool_parameters([table.mle_parameters for table in tables]), mle),
        overfitting=tuple(
            _pool_overfitting(overfitting, [table.overfitting[index] for table in tables])
            for index, overfitting in enumerate(typical.overfitting)
        ),
        log_likelihood=float(np.mean([table.log_likelihood for table in tables])),
        auxiliary=pool_estimates([table.auxiliary for table in tables])
        if len(typical.auxiliary.coef)
        else typical.auxiliary,
        tested=None if tested is None else TestedSubset(tested[0], pool_estimates(tested[1])),
        posterior=_pool_posteriors(tables),
        smooth=pool_smooth_terms([table.smooth for table in tables]),
    )


def collect_tested(tables: Sequence[Inference]) -> tuple[Index, list[Estimates]] | None:
    """Return the positions that are tested in every table, and each table's estimates of them."""
    positions = reduce(np.intersect1d, map(_get_tested_positions, tables))
    if not len(positions):
        return None
    subsets = [table.tested for table in tables if table.tested is not None]
    return positions, [subset.estimates.combine(1.0 * (positions[:, None] == subset.positions)) for subset in subsets]


def pool_calibrations(tables: Sequence[Calibration], factor: float = 1.0) -> Calibration:
    """Return `factor` times the mean predictor. It has no signal, or is a penalised fit, if most tables' are so."""
    has_signal = 2 * sum(table.slope == 0 for table in tables) <= len(tables)
    alphas = [table.alpha for table in tables if table.alpha is not None]
    return replace(
        tables[0],
        coef=factor * np.mean([table.coef for table in tables], axis=0),
        left_out_move=None,
        slope=factor * float(np.mean([table.slope for table in tables])) if has_signal else 0.0,
        rescaling=factor * float(np.mean([table.rescaling for table in tables])) if has_signal else 0.0,
        kind=Counter(table.kind for table in tables).most_common(1)[0][0],
        alpha=float(np.median(alphas)) if 2 * len(alphas) >= len(tables) else None,
    )


def compute_imputation_shrinkage(tables: Sequence[Estimates], gram: Matrix) -> float:
    """Return the further factor that calibrates a mean of predictors, each calibrated on its own table.

    Values are imputed under noisy coefficients, so a completed table takes that noise for signal. Measured as
    variances of the predictor, let Q be the size of the mean coefficients, and W and B the within- and
    between-imputation noise. One table is shrunk by 1 - W / (Q + B), where the mean needs 1 - (W + B) / Q.
    `gram` is the covariance of the columns.
    """
    coefs = np.array([table.coef for table in tables])
    mean = coefs.mean(axis=0)
    size = float(mean @ gram @ mean) + 1e-300
    within_noise = float(np.mean([np.sum(gram * table.sampling_covariance) for table in tables]))
    between_noise = float(np.sum((coefs - mean) @ gram * (coefs - mean))) / (len(coefs) - 1)
    required = max(1 - (within_noise + between_noise * (1 + 1 / len(coefs))) / size, MIN_SIGNAL_FRACTION)
    applied = max(1 - within_noise / (size + between_noise), MIN_SIGNAL_FRACTION)
    return required / applied


def match_baseline_to_pool(parameters: Parameters, tables: Sequence[Estimates], gram: Matrix) -> Parameters:
    """Return the pooled, corrected `parameters` of one proportional hazard, with the baseline that suits them.

    A completed table takes the between-imputation noise of its coefficients for signal, so its baseline goes with a
    true predictor that varies more than the pooled one. The new baseline gives the pooled predictor the mean survival
    curve that the tables have, for normal predictors. `gram` is the covariance of the columns.
    """
    (grid,), (baseline,) = parameters.grids, parameters.baselines

    def compute_signal_variance(coef: Vector, covariance: Matrix) -> float:
        return float(coef @ gram @ coef - np.sum(gram * covariance))

    def compute_marginal_log_hazards(variance: float) -> Vector:
        hazards = np.exp(_LOG_HAZARDS[:, None] + np.sqrt(np.clip(variance, 0, MAX_SIGNAL_VARIANCE)) * _NORMAL_GRID)
        return np.log(-logsumexp(log_softmax(-(_NORMAL_GRID**2) / 2) - hazards, axis=1))

    in_tables = float(np.mean([compute_signal_variance(table.coef, table.sampling_covariance) for table in tables]))
    in_pool = min(compute_signal_variance(parameters.coef[0], parameters.covariance), in_tables)
    if not np.isfinite(in_tables + in_pool):
        return parameters
    matched = np.interp(compute_marginal_log_hazards(in_tables), compute_marginal_log_hazards(in_pool), _LOG_HAZARDS)
    is_inside = (_LOG_HAZARDS[0] < matched) & (matched < _LOG_HAZARDS[-1])
    factors = np.ones(len(baseline.steps))
    for span in grid.stratum_slices:
        steps = np.maximum(baseline.steps[span], 1e-300)
        totals = np.cumsum(steps)
        totals *= np.exp(np.interp(np.log(totals), _LOG_HAZARDS[is_inside], (matched - _LOG_HAZARDS)[is_inside]))
        factors[span] = np.maximum(np.diff(totals, prepend=0.0), 0.0) / steps
    matched_baseline = replace(baseline, steps=baseline.steps * factors, variance=baseline.variance * factors**2)
    return replace(parameters, baselines=(matched_baseline,))


def _get_tested_positions(table: Inference) -> Index:
    return np.zeros(0, np.intp) if table.tested is None else table.tested.positions


def _pool_overfitting(typical: Overfitting, tables: Sequence[Overfitting]) -> Overfitting:
    rows = [(table.kappa, table.v, table.signal, table.stabilised_kappa, table.p_any_signal) for table in tables]
    kappa, v, signal, stabilised_kappa, p_any_signal = np.median(rows, axis=0).tolist()
    return replace(
        typical, kappa=kappa, v=v, signal=signal, stabilised_kappa=stabilised_kappa, p_any_signal=p_any_signal
    )


def _pool_posteriors(tables: Sequence[Inference]) -> SparsePosterior | None:
    """Pool the tests of spike-and-slab fits by Rubin's rules. The credible sets are those that most tables have."""
    posteriors = [table.posterior for table in tables if table.posterior is not None]
    if not posteriors:
        return None
    count, first = len(posteriors), posteriors[0]
    coefs = np.array([table.estimates[0].coef for table in tables])
    se = np.array([posterior.se for posterior in posteriors])
    variance = np.mean(se**2, axis=0) + (1 + 1 / count) * coefs.var(axis=0, ddof=1)
    z = np.sign(coefs) * -ndtri(np.maximum([posterior.p for posterior in posteriors], 1e-300) / 2)
    between = (1 + 1 / count) * z.var(axis=0, ddof=1)
    df = (count - 1) * (1 + 1 / np.maximum(between, 1e-6)) ** 2
    p = 2 * stdtr(df, -np.abs(z.mean(axis=0)) / np.sqrt(1 + between))
    inclusion = np.mean([posterior.inclusion_probability for posterior in posteriors], axis=0)
    codes = np.full(len(p), -1)
    set_p: list[float] = []
    for members in first.list_set_members():
        matches = [(posterior, posterior.credible_sets[members].max()) for posterior in posteriors]
        p_values = [posterior.set_p[code] if code >= 0 else 1.0 for posterior, code in matches]
        if 2 * sum(code >= 0 for _, code in matches) > count:
            codes[members] = len(set_p)
            set_p.append(p[members[0]] if len(members) == 1 else np.median(p_values))
    return SparsePosterior(np.sqrt(variance), p, inclusion, codes, np.array(set_p), first.df, first.priors)


def _match_estimates(parameters: Parameters, estimates: Sequence[Estimates]) -> Parameters:
    """Give `parameters` the coefficients and standard errors of `estimates`, and keep their correlations."""
    coef, covariance = np.array([predictor.coef for predictor in estimates]), parameters.covariance
    if covariance.size:
        variances = np.concatenate([predictor.covariance.diagonal() for predictor in estimates])
        scales = np.ones(len(covariance))
        scales[: coef.size] = np.sqrt(np.abs(variances) / np.maximum(covariance.diagonal()[: coef.size], 1e-300))
        covariance = covariance * np.outer(scales, scales)
    return replace(parameters, coef=coef, covariance=covariance)
