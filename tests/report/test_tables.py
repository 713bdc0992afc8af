"""Result tables as text."""

import math

import pandas as pd

from outlast.report import tables


def test_empty_columns_are_omitted():
    scores = pd.DataFrame({"auc_365": [0.75, math.nan], "brier": math.nan}, index=["cox", "lasso"])
    assert tables.tabulate_scores(scores) == (["model", "AUC at 365"], [["cox", "0.750"], ["lasso", ""]])
