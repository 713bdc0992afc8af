"""The report's methods paragraph says what the fit did."""

import html
import re

import numpy as np
import pytest
from support import build_table_b

import outlast as ol

TABLE = build_table_b().assign(dose=np.sin(np.arange(14)))
X = TABLE[["age", "dose"]]
SINGLE = ol.Outcome(TABLE.time, TABLE.event)
COMPETING = ol.Outcome.competing(TABLE.time, TABLE.event * (1 + np.arange(14) // 2 % 2))
EXACT_INTERVALS = ol.Outcome.interval(TABLE.time, TABLE.time.where(TABLE.event == 1))


@pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
@pytest.mark.parametrize(
    ("model", "y", "roles", "expected", "unexpected"),
    [
        (
            ol.CauseSpecificCox(penalty="lasso", alpha=0.01, correction=None),
            COMPETING,
            {},
            ["a lasso penalty", "lambda = 0.01"],
            ["ridge", "Standard errors", "calibrated"],
        ),
        (
            ol.Cox(correction=None),
            EXACT_INTERVALS,
            {"cluster": np.arange(14) // 2},
            ["Efron's method", "14 observations", "sandwich"],
            ["interval-censored", "intervals", "corrected"],
        ),
        (
            ol.Linear(missing="drop"),
            TABLE.time.mask(TABLE.index == 3),
            {"cluster": np.arange(14)},
            ["13 observations", "excluded 1 row with a missing value"],
            ["profile likelihood", "corrected"],
        ),
    ],
    ids=["cause-specific lasso", "exact intervals in clusters", "least squares with a missing outcome"],
)
def test_methods_describe_the_fit(tmp_path, model, y, roles, expected, unexpected):
    ol.write_report(model.fit(X, y, **roles), X, y, tmp_path / "page.html", **roles)
    page = html.unescape((tmp_path / "page.html").read_text(encoding="utf-8"))
    paragraph = re.search("We fitted.*?Analyses used", page)[0]
    assert [text for text in expected if text not in paragraph] == []
    assert [text for text in unexpected if text in paragraph] == []
