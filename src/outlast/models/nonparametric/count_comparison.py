"""Compare groups' mean cumulative counts: over all of follow-up, and at given times.

The score of group g sums n_g (dm_g - dm) over the risk sets, where n_g is its weight at risk, dm_g the step of its mean
count, and dm the mean of those steps weighted by n. For two groups that is the log-rank statistic of Ghosh and Lin. Its
variance sums the units' squared influences, with dm in place of each dm_g, as holds under the null hypothesis.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from outlast.data.recurrent_events import RecurrentEvents, read_recurrent_events
from outlast.data.risk_sets import RiskSets
from outlast.data.risk_sets.mean_count import compute_survival_before, compute_terminal_jumps
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.io.noted_frame import attach_notes
from outlast.io.parsing import columns
from outlast.models.effect_table import EffectTabulator, Horizons
from outlast.models.nonparametric.group_comparison import order_levels
from outlast.models.nonparametric.log_rank import compute_chi_square, read_groups
from outlast.models.nonparametric.mean_count import compute_count_limits, estimate_count_steps
from outlast.numerics.arrays import Index, Matrix, Vector

MAX_GROUPS = 30


@dataclass(frozen=True, repr=False)
class CountComparison:
    """The result of `compare_mean_counts`.

    Attributes
    ----------
    statistic, df, p
        The chi-square test of equal mean counts at all times.
    table
        The numbers of subjects, counted events and terminal events in each group.
    estimates
        With `times`, the table of `compare_groups`, whose estimands are "mean_count", "mean_count_difference" and
        "mean_count_ratio". Otherwise None.
    notes
        Which events were counted, and which were terminal.
    """

    statistic: float
    df: int
    p: float
    table: pd.DataFrame
    estimates: pd.DataFrame | None
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        test = f"Equal mean counts: chi-square {self.statistic:.4g} on {self.df} df, p = {self.p:.3g}"
        estimates = [] if self.estimates is None else [self.estimates.to_string(index=False)]
        return "\n\n".join([str(self.table), *estimates, "\n".join([test, *self.notes])])


def compare_mean_counts(
    y: object, groups: ArrayLike, strata: ArrayLike | None = None, *, times: ArrayLike | None = None,
    reference: object = None, event: ArrayLike | None = None, terminal: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None, cluster: ArrayLike | None = None, level: float = 0.95,
) -> CountComparison:  # fmt: skip
    """Test whether groups have the same mean cumulative count of recurrent events.

    With a terminal event this is the log-rank test of Ghosh and Lin. Without one, it is the robust score test of R's
    `coxph(y ~ groups, cluster = subject, ties = "breslow")`.

    Parameters
    ----------
    y, event, terminal, sample_weight, cluster
        As in `MeanCumulativeCount.fit`.
    groups : array-like
        The group of each row. With a terminal event, a subject must stay in one group.
    strata : array-like or table, optional
        The stratum of each row. The test compares groups within strata; the estimates at `times` ignore them.
    times : array-like, optional
        The times at which to estimate each group's mean count, and its difference from and ratio to the reference's.
    reference : optional
        The reference group. By default, the first.
    level : float, default=0.95
        The level of the confidence intervals.

    Returns
    -------
    CountComparison
        The `statistic`, `df` and `p`, a `table` of counts, and the `estimates` at `times`.

    Examples
    --------
    >>> import outlast as ol
    >>> start, stop = [0, 1, 2, 0, 3, 0, 0], [1, 2, 4, 3, 4, 4, 4]
    >>> y = ol.Outcome(stop, [1, 1, 0, 1, 0, 0, 0], entry=start, subject=list("AAABBCD"))
    >>> round(ol.compare_mean_counts(y, list("aaaaabb")).statistic, 3)
    3.273
    """
    data = read_recurrent_events(y, event, terminal, sample_weight, cluster)
    name, codes, labels = read_groups(groups, len(data.y), MAX_GROUPS)
    order = order_levels(labels, reference, name)
    if not (data.weight * data.is_counted).any():
        raise InputError("There are no counted events with a weight above zero, so there is nothing to compare.")
    if data.is_terminal.any() and data.y.subject is not None:
        last_codes = np.empty(data.y.subject.max() + 1, np.intp)
        last_codes[data.y.subject] = codes
        remedy = "with a terminal event, give each subject one group, such as that at entry"
        columns.reject_rows(last_codes[data.y.subject] != codes, name, "changes within a subject", remedy)
    stratum_codes = None if strata is None else columns.read_group_codes(strata, "strata", len(data.y))
    influence = _compute_score_influence(data, RiskSets(data.y, stratum_codes, data.weight), codes, len(labels))
    statistic, df = compute_chi_square(influence.sum(axis=0), influence.T @ influence, name)

    subjects = data.units if data.y.subject is None else data.y.subject
    counts = {
        "subjects": [np.count_nonzero(np.bincount(subjects[codes == code])) for code in range(len(labels))],
        "events": np.bincount(codes[data.is_counted], minlength=len(labels)),
        "terminal_events": np.bincount(codes[data.is_terminal], minlength=len(labels)),
    }
    notes, estimates = [str(data.note)], None
    if times is not None:
        notes.append(f"Contrasts are with {name} = {labels[order[0]]}, and are not adjusted for covariates or strata.")
        subsets = {labels[code]: data.select_rows((codes == code) & (data.weight > 0)) for code in order}
        unit_count = int(data.units.max()) + 1
        estimates = attach_notes(_estimate_at_times(subsets, name, times, level, unit_count), notes, level)
    table = pd.DataFrame(counts, pd.Index(labels, name=name))
    return CountComparison(statistic, df, float(chdtrc(df, statistic)), table, estimates, tuple(notes))


def _compute_score_influence(data: RecurrentEvents, sets: RiskSets, codes: Index, group_count: int) -> Matrix:
    """Return units by groups: terms whose column sums are the scores, in units of a typical event's weight."""
    # Indices into flat arrays of sets by groups, which have a leading row of zeros.
    entries, exits = sets.first * group_count + codes, sets.last * group_count + codes
    counted, terminal = sets.weight * data.is_counted, sets.weight * data.is_terminal

    def sum_by_cell(cells: Index, weight: Vector) -> Matrix:
        return np.bincount(cells, weight, (len(sets) + 1) * group_count).reshape(-1, group_count)

    def pad_cells(values: Matrix) -> Vector:
        return np.r_[np.zeros(group_count), values.ravel()]

    counted_weight, terminal_weight = sum_by_cell(exits, counted)[1:], sum_by_cell(exits, terminal)[1:]
    at_risk = sets.sum_at_risk(sets.weight[:, None] * (codes[:, None] == np.arange(group_count)))
    at_risk = np.maximum(at_risk, terminal_weight)
    terminal_jump = compute_terminal_jumps(at_risk, terminal_weight)
    terminal_hazard = terminal_weight / np.maximum(at_risk, 1e-300)
    survival = compute_survival_before(sets, terminal_weight, terminal_jump)
    shares = at_risk / sets.weight_at_risk[:, None]
    pooled_steps = (np.einsum("kg,kg->k", survival, counted_weight) / sets.weight_at_risk)[:, None]
    stratum_ends = sets.starts[sets.stratum_codes + 1] - 1
    influence = []
    for group in range(group_count - 1):
        contrast = (np.arange(group_count) == group) - shares[:, group, None]  # sets by the group of a row
        totals = sets.accumulate_steps(contrast * at_risk * pooled_steps)
        jump = terminal_jump * (totals[stratum_ends] - totals)  # a terminal event lowers every later step
        drift = pad_cells(np.cumsum(jump * terminal_hazard - contrast * pooled_steps, axis=0))
        residuals = sets.weight * (drift[exits] - drift[entries])
        residuals += counted * pad_cells(contrast * survival)[exits] - terminal * pad_cells(jump)[exits]
        influence.append(np.bincount(data.units, residuals))
    influence.append(-np.sum(influence, axis=0))  # the scores sum to zero
    return np.column_stack(influence) / sets.weight.mean(where=sets.event)


def _estimate_at_times(
    subsets: dict[str, RecurrentEvents], name: str, times: ArrayLike, level: float, unit_count: int
) -> pd.DataFrame:
    """Tabulate the groups in `subsets`, of which the first is the reference. A unit can have rows in several."""
    if not np.size(times):
        raise InputError("times must have at least one time; leave it out for the test alone.")
    horizons = Horizons.from_arguments(times, None)
    values, influence = [], []
    for label, subset in subsets.items():
        last_time = subset.y.time.max(initial=0.0)
        if excess := horizons.describe_excess(last_time):
            raise InputError(
                f"{excess} is past the follow-up of {name} = {label}, which ends at {last_time:g}; choose a time up "
                "to that."
            )
        estimate = estimate_count_steps(subset)
        set_counts = np.searchsorted(estimate.sets.times, horizons.times * (1 + subset.y.tolerance), side="right")
        values.append(np.r_[0.0, np.cumsum(estimate.steps)][set_counts])
        influence.append([np.bincount(subset.units, estimate.compute_influence(k), unit_count) for k in set_counts])
    mean, covariance = np.column_stack(values), np.einsum("gti,hti->tgh", influence, influence)
    tabulator = EffectTabulator(horizons.times, list(subsets), covariance, level)
    tables = [
        tabulator.tabulate_levels("mean_count", mean, *compute_count_limits(mean, tabulator.se, level, "log")),
        tabulator.tabulate_differences("mean_count_difference", mean),
        tabulator.tabulate_ratios("mean_count_ratio", mean),
    ]
    return pd.concat(tables, ignore_index=True)
