"""A regression's terms as tables, for the terminal and the report alike: joint tests, and splines as contrasts."""

import pandas as pd

from outlast.inference.spline_contrasts import iterate_contrast_rows, list_splines
from outlast.inference.term_hypotheses import ALL_TERMS
from outlast.io.formatting import format_fixed, format_p_value
from outlast.models.regression.estimator import Regression
from outlast.report.tables import TextTable

MAX_TESTED_COLUMNS = 200  # a wider model is shown by its clearest coefficients


def replace_basis_rows(model: Regression, rows: pd.DataFrame, part: str | None) -> pd.DataFrame:
    """Return `rows` of a part's summary, with those of splines replaced by their rows in `summarize_effects`."""
    fitted, rows = model.model_.columns, rows[~rows.index.isin(model.list_excluded_columns(part))]
    if not list_splines(fitted.encoder):
        return rows
    contrasts: dict[str, list[str]] = {}
    for contrast in iterate_contrast_rows(fitted):
        for column in contrast.weights:
            contrasts.setdefault(fitted.names[column], []).append(contrast.label)
    effects = model.summarize_effects(part=part)
    return effects[effects.index.isin([label for name in rows.index for label in contrasts.get(name, [name])])]


def select_term_tests(model: Regression, part: str | None = None) -> pd.DataFrame | None:
    """Return the rows of `test_terms` that have a p-value, or None if they would only repeat the coefficients' own."""
    fitted = model.model_.columns
    if len(fitted.names) > MAX_TESTED_COLUMNS or (fitted.encoder.is_identity and fitted.periods is None):
        return None
    tests = model.test_terms(part).dropna(subset="p")
    return tests if (tests["df"][~tests.index.str.endswith(ALL_TERMS)] > 1).any() else None


def tabulate_term_tests(tests: pd.DataFrame) -> TextTable:
    rows = [
        [str(row.Index), format_fixed(row.statistic), str(row.df), format_p_value(row.p)] for row in tests.itertuples()
    ]
    return TextTable(["joint test", "chi-square", "df", "p"], rows)
