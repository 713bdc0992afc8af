"""Nonparametric survival curves, and tests that compare them between groups."""

from outlast.models.nonparametric.aalen_johansen import AalenJohansen
from outlast.models.nonparametric.gray import gray_test
from outlast.models.nonparametric.group_comparison import compare_groups
from outlast.models.nonparametric.kaplan_meier import KaplanMeier
from outlast.models.nonparametric.log_rank import LogRank, logrank
from outlast.models.nonparametric.max_combo import MaxCombo, maxcombo
from outlast.models.nonparametric.pseudo_values import compute_pseudo_values
from outlast.models.nonparametric.turnbull import Turnbull

__all__ = [
    "AalenJohansen",
    "KaplanMeier",
    "LogRank",
    "MaxCombo",
    "Turnbull",
    "compare_groups",
    "compute_pseudo_values",
    "gray_test",
    "logrank",
    "maxcombo",
]
