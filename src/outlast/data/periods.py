"""Effects that change from one period of follow-up to the next: the remedy for hazards that are not proportional."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from outlast.data import step_function
from outlast.data.encoding import Encoder
from outlast.data.encoding.term_names import TermNameIndex
from outlast.data.outcome import Outcome
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.sparse_matrix import SparseMatrix


def find_term(name: str, encoder: Encoder, option_name: str) -> str:
    """Return the term of `encoder` that an option names, in any spelling."""
    terms = list(encoder.term_columns)
    if (index := TermNameIndex(terms).find(name)) is None:
        raise InputError(f"{option_name} names {name!r}, which is not a term; the terms are {format_list(terms)}.")
    return terms[index]


@dataclass(frozen=True)
class Periods:
    """Period k is (cuts[k - 1], cuts[k]].

    Column j of the fit copies column source[j] of the design in the periods k where is_active[k, j], and is zero in
    the others.
    """

    cuts: Vector
    source: Index
    is_active: Mask
    names: tuple[str, ...]

    @classmethod
    def from_option(cls, periods: Mapping[str, ArrayLike], encoder: Encoder) -> Periods:
        """Validate the `periods` option, which maps terms of `encoder` to the times at which their effects change."""
        if not isinstance(periods, Mapping):
            raise InputError("periods must map a term to the times at which its effect changes, as in {'age': [90]}.")
        cuts_by_term = {}
        for name, values in periods.items():
            times = np.unique(step_function.check_times(values, "periods"))
            term = find_term(name, encoder, "periods")
            if not (len(times) and times[0] > 0 and np.isfinite(times[-1])):
                raise InputError(f"The periods of {name!r} need one or more finite times above zero.")
            cuts_by_term[term] = times
        cuts = np.unique(np.concatenate(list(cuts_by_term.values())))
        starts = np.r_[0.0, cuts]
        source, masks, names = [], [], []
        for term, span in encoder.term_columns.items():
            for column, (start, stop) in product(span, pairwise([0.0, *cuts_by_term.get(term, ()), np.inf])):
                suffix = f" after {start:g}" if stop == np.inf else f" in ({start:g}, {stop:g}]"
                source.append(column)
                masks.append((starts >= start) & (starts < stop))
                names.append(encoder.column_names[column] + (suffix if term in cuts_by_term else ""))
        return cls(cuts, np.array(source), np.column_stack(masks), tuple(names))

    def split_outcome(self, y: Outcome) -> tuple[Outcome, Index, Index]:
        """Split each row of `y` at the cuts. Return the episodes, and the row and the period of each."""
        entry = np.full(len(y), -1.0) if y.entry is None else y.entry  # before an event at time zero
        first = np.searchsorted(self.cuts, entry * (1 + y.tolerance), side="right")
        last = np.maximum(np.searchsorted(self.cuts * (1 + y.tolerance), y.time), first)
        counts = last - first + 1
        rows = np.repeat(np.arange(len(y)), counts)
        periods = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts - first, counts)
        edges = np.r_[-1.0, self.cuts, np.inf]
        is_last = periods == last[rows]
        episodes = y[rows].replace(
            entry=np.where(periods == first[rows], entry[rows], edges[periods]),
            time=np.where(is_last, y.time[rows], edges[periods + 1]),
            event=y.event[rows] & is_last,
        )
        return episodes, rows, periods

    def compute_activity(self, times: Vector) -> Matrix:
        """Return the factor on each column of the fit at each of `times`."""
        return 1.0 * self.is_active[np.searchsorted(self.cuts, times)]

    def expand_design(self, design: Matrix, period: int | Index) -> Matrix:
        """Return the columns of the fit in one `period`, or in each row's."""
        if isinstance(design, SparseMatrix):
            periods = np.broadcast_to(period, len(design))
            return design.take(self.source, axis=1).scale_by_group(periods, self.is_active)
        return np.ascontiguousarray(design[:, self.source] * self.is_active[period])
