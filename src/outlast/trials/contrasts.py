"""The arms of a treatment in a fitted regression, and the contrast between two of them."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from outlast.errors import InputError
from outlast.io.parsing import columns
from outlast.models.regression.counterfactuals import read_treatment
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.trials.baseline import MAX_ARMS, SPELLING_REMEDY, format_arm_titles


class Arms(NamedTuple):
    """A treatment's `labels` and their `values` in the model's coding, with the reference arm first.

    `codes` index them for each row, with -1 for a missing value.
    """

    name: str
    labels: list[str]
    values: Vector
    codes: Index

    @classmethod
    def from_model(cls, model: Regression, values: Matrix, treatment: str) -> Self:
        """`values` are those of `model.read_values`."""
        names, variables = columns.NameIndex(model.columns_used_), model.model_.columns.encoder.variables
        index = names.find(treatment) if isinstance(treatment, str) else None
        if index is not None and variables[index].levels is None:
            name, count = variables[index].name, len(pd.Series(values[:, index]).dropna().unique())
            if count > 2:
                raise InputError(
                    f"The treatment {name!r} was fitted as a number, and has {count:,} values. If they are arms, fit "
                    f"with categorical=[{name!r}]; for a dose, use estimate_partial_effect."
                )
        name, index, _, arm_values, labels = read_treatment(model.model_, treatment, values, None)
        if len(labels) > MAX_ARMS:
            raise InputError(f"The treatment {name!r} has {len(labels):,} arms, and the limit is {MAX_ARMS}.")
        column = values[:, index]
        codes = np.where(np.isnan(column), -1, np.searchsorted(arm_values, column))
        columns.reject_spelling_variants(codes, labels, name, SPELLING_REMEDY)
        return cls(name, labels, arm_values, codes)

    @property
    def titles(self) -> dict[str, str]:
        """The name of each arm in text and figures, by label."""
        return dict(zip(self.labels, format_arm_titles(self.name, self.labels), strict=True))

    def to_series(self) -> pd.Series:
        """Return each row's arm as a categorical column, whose first level is the reference."""
        return pd.Series(pd.Categorical.from_codes(self.codes, pd.Index(self.labels)), name=self.name)


def estimate_arm_contrast(
    model: Regression, values: Matrix, arms: Arms, arm: int, level: float, part: object, period: int = 0
) -> pd.Series:
    """Return `model.contrast` of the arm with index `arm` against the reference, averaged over the rows `values`.

    Raise InputError if it is not finite or, as under some penalties, has no standard error.
    """
    fitted = model.model_.columns
    encoder, index = fitted.encoder, model.columns_used_.index(arms.name)
    levels = encoder.variables[index].levels
    difference = np.zeros(len(encoder.column_names))
    for term in (term for term in encoder.terms if index in term.sources):
        blocks = []
        for code in (0, arm):
            assigned = values.copy()
            assigned[:, index] = arms.values[code] if levels is None else levels.index(arms.labels[code])
            blocks.append(term.build_columns(assigned, encoder.variables))
        difference[encoder.term_columns[term.name]] = np.ma.masked_invalid(blocks[1] - blocks[0]).mean(0).filled(0.0)
    weights = np.zeros(len(fitted.names))
    weights[fitted.indices] = fitted.expand_periods(difference[None])[period][0]
    weights[~np.isin(np.arange(len(weights)), model.model_.parts[model.get_part_index(part)].indices)] = 0.0
    if not (weights.any() and np.isfinite((contrast := model.contrast(weights, level, part))["coef"])):
        raise InputError(f"The model has no finite effect of {arms.name} = {arms.labels[arm]}.")
    return contrast


def list_effect_modifiers(model: Regression, treatment: str) -> list[str]:
    """Return the variables with which `treatment` interacts in the model."""
    encoder, index = model.model_.columns.encoder, model.columns_used_.index(treatment)
    sources = {source for term in encoder.formula or () if index in term.sources for source in term.sources}
    return [encoder.variables[source].name for source in sorted(sources - {index})]
