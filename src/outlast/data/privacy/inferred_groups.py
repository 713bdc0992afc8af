"""The small levels of a model whose file predates `SmallGroups`, inferred from its design's means and covariances."""

import numpy as np

from outlast.data.encoding.encoder import Encoder
from outlast.data.encoding.terms import Term
from outlast.data.imputation.conditional_mean import ConditionalMeanImputer
from outlast.data.privacy.small_groups import MIN_SUBJECTS, build_private_basis
from outlast.numerics.arrays import Index, Mask, Matrix, Vector


def infer_small_levels(
    encoder: Encoder, centre: Vector, imputer: ConditionalMeanImputer, subject_count: float
) -> tuple[Index, Matrix, Vector] | None:
    """Return the `columns`, `directions` and `anchor` of `SmallGroups`, or None if a cell may be small."""
    proportions = centre % 1
    is_indicator = np.isclose(imputer.variance, proportions * (1 - proportions), rtol=0.02, atol=0)
    is_rare = is_indicator & _is_small(np.minimum(proportions, 1 - proportions) * subject_count)
    column_values = {column: float(round(centre[column])) for column in np.flatnonzero(is_rare).tolist()}
    main_effects = {
        term.name: np.array(encoder.term_columns[term.name]) for term in encoder.terms if len(term.factors) == 1
    }
    combinations = []
    for columns in main_effects.values():
        has_small_reference = _is_small((1 - centre[columns].sum()) * subject_count)
        if len(columns) > 1 and is_indicator[columns].all() and has_small_reference:
            ordinary = columns[~is_rare[columns]]
            combinations.append((ordinary, np.ones(len(ordinary)), 1.0))
    for term in encoder.terms:
        if len(term.factors) > 1:
            cell_proportions = _compute_cell_proportions(term, main_effects, is_indicator, proportions, imputer)
            if cell_proportions is None or _is_small(cell_proportions * subject_count).any():
                return None
    return build_private_basis(len(centre), column_values, combinations)


def _is_small(subject_counts: Vector) -> Mask:
    """Apply `is_small_group` to counts derived from means, which are not exact integers."""
    return (subject_counts > 1e-6) & (subject_counts < MIN_SUBJECTS - 0.5)


def _compute_cell_proportions(
    term: Term, main_effects: dict[str, Index], is_indicator: Mask, proportions: Vector, imputer: ConditionalMeanImputer
) -> Matrix | None:
    """Return the proportion of rows in each cell of the discrete factors of `term`, if the moments determine it."""
    if not all(factor.name in main_effects for factor in term.factors):
        return None
    discrete = [columns for factor in term.factors if is_indicator[columns := main_effects[factor.name]].all()]
    margins = [np.append(proportions[columns], 1 - proportions[columns].sum()) for columns in discrete]
    if len(discrete) < 2:
        return margins[0] if margins else np.ones(1)
    if len(discrete) > 2 or not imputer.is_full_rank:
        return None
    first, second = (np.vstack([np.eye(len(columns)), -np.ones(len(columns))]) for columns in discrete)
    return first @ imputer.covariance_or_factor[np.ix_(*discrete)] @ second.T + np.outer(*margins)
