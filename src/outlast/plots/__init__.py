"""Results as figures. Each function draws on the Matplotlib axes `ax`, by default new ones, and returns them."""

from outlast.plots.associations import manhattan, qq, volcano
from outlast.plots.contacts import contact_map
from outlast.plots.diagnostics import agreement, calibration, overfitting, schoenfeld
from outlast.plots.effects import forest, importance, path
from outlast.plots.explanations import explanation
from outlast.plots.nonparametric import incidence, kaplan_meier, mean_count, turnbull
from outlast.plots.partial_effects import partial_effect
from outlast.plots.planning import plan
from outlast.plots.predictions import classes, curves, predicted_incidence
from outlast.plots.states import predicted_states, state_probabilities
from outlast.plots.subgroups import subgroup_forest
from outlast.plots.time_effects import time_effect
from outlast.plots.validation import decision_curve, scores_over_time, smooth_calibration

__all__ = [
    "agreement",
    "calibration",
    "classes",
    "contact_map",
    "curves",
    "decision_curve",
    "explanation",
    "forest",
    "importance",
    "incidence",
    "kaplan_meier",
    "manhattan",
    "mean_count",
    "overfitting",
    "partial_effect",
    "path",
    "plan",
    "predicted_incidence",
    "predicted_states",
    "qq",
    "schoenfeld",
    "scores_over_time",
    "smooth_calibration",
    "state_probabilities",
    "subgroup_forest",
    "time_effect",
    "turnbull",
    "volcano",
]
