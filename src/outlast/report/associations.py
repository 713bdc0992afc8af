"""The plots and tables with which the results of a wide fit open and close."""

from functools import partial

import numpy as np
import pandas as pd

from outlast import plots
from outlast.errors import format_count
from outlast.inference.results import Part
from outlast.inference.summary import build_credible_set_table, build_prior_table
from outlast.io.formatting import capitalize_first
from outlast.models.regression.estimator import Regression
from outlast.report.blocks import Block, render_image
from outlast.report.tables import tabulate_credible_sets, tabulate_priors

MIN_PLOTTED_TESTS = 50
_FALSE_DISCOVERY_RATE = 0.05
_MAX_SET_ROWS = 30


def build_association_blocks(model: Regression, part: Part, positions: pd.DataFrame | None) -> list[Block]:
    """Return a count of the discoveries, and Manhattan, volcano and QQ plots, if `part` has enough p-values."""
    label = part.label or None
    summary = model.summary(part=label)
    if (test_count := summary["p_adjusted"].notna().sum()) < MIN_PLOTTED_TESTS:
        return []
    discoveries = summary[summary["p_adjusted"] <= _FALSE_DISCOVERY_RATE]
    count, set_sentence, set_caption = len(discoveries), "", ""
    if part.posterior is not None:
        sets = build_credible_set_table(part, model.model_.columns.names)
        sets = sets[sets["p_adjusted"] <= _FALSE_DISCOVERY_RATE]
        count = discoveries["credible_set"].isna().sum() + len(sets)
        if any(len(members) > 1 for members in sets["members"]):
            set_sentence = ", counting each credible set once"
            set_caption = " A diamond is a credible set as a whole, joined to its members."
    prefix = f"{label}: " if label else ""
    sentence = (
        f"{prefix}{format_count(count, 'discovery', 'discoveries')} among {test_count:,} tested covariates, at a false "
        f"discovery rate of {_FALSE_DISCOVERY_RATE:.0%}{set_sentence}."
    )
    manhattan = partial(plots.manhattan, model, positions=positions, q=_FALSE_DISCOVERY_RATE, part=label)
    volcano = partial(plots.volcano, model, most=6, q=_FALSE_DISCOVERY_RATE, part=label)
    qq_caption = "QQ plot. Most points follow the diagonal if most covariates have no effect."
    return [
        capitalize_first(sentence),
        [render_image(manhattan, f"Manhattan plot of each covariate's p-value.{set_caption}", 3.4, is_wide=True)],
        [
            render_image(volcano, "Volcano plot of p-values against effects.", 3.8),
            render_image(partial(plots.qq, model, part=label), qq_caption, 3.8),
        ],
    ]


def build_posterior_blocks(model: Regression, part: Part) -> list[Block]:
    """Return the credible sets with several members and the priors, if `part` is a spike-and-slab fit."""
    if part.posterior is None:
        return []
    blocks: list[Block] = []
    sets = build_credible_set_table(part, model.model_.columns.names)
    sets = sets[np.array([len(members) > 1 for members in sets["members"]], dtype=bool)].sort_values("p", kind="stable")
    if len(sets):
        sentence = "Each of these credible sets holds one effect, and the data cannot tell which member has it."
        if len(sets) > _MAX_SET_ROWS:
            sentence += f" The table has the {_MAX_SET_ROWS} clearest of {len(sets):,}."
        blocks += [sentence, tabulate_credible_sets(sets.head(_MAX_SET_ROWS))]
    sentence = "The estimated prior. The background is the sum of a block's small effects on the linear predictor."
    return [*blocks, sentence, tabulate_priors(build_prior_table(part.posterior))]
