import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, evaluate_in_r
from trial_data import simulate_trial

import outlast as ol

NUMBERS = ["mean", "sd", "lower_quartile", "median", "upper_quartile"]


def test_statistics_and_standardised_differences_equal_r(tmp_path):
    table = simulate_trial()[["arm", "age", "site"]]
    table.loc[::7, "age"] = table.loc[::11, "site"] = np.nan
    table.to_csv(tmp_path / "trial.csv", index=False)
    expected = evaluate_in_r(
        tmp_path / "trial.csv",
        """x <- split(d$age, d$arm); p <- prop.table(table(d$arm, d$site), 1); e <- (p[1, ] - p[2, ])[-1]
        S <- (diag(colSums(p)) - crossprod(p))[-1, -1] / 2""",
        numbers="t(sapply(x, function(v) c(mean(v, na.rm = TRUE), sd(v, TRUE), quantile(v, 1:3 / 4, na.rm = TRUE))))",
        age_smd="abs(diff(sapply(x, mean, na.rm = TRUE))) / sqrt(mean(sapply(x, var, na.rm = TRUE)))",
        fractions="p",
        site_smd="sqrt(e %*% solve(S, e))",
        missing="tapply(is.na(d$age), d$arm, sum)",
    )
    result = ol.describe_covariates(table, "arm", categorical=["site"], formatted=False).query("group != 'All'")
    age, site = result.query("covariate == 'age'"), result.query("covariate == 'site'")
    assert_close(age[NUMBERS].to_numpy().ravel(), expected["numbers"])
    assert_close(age["missing"], expected["missing"])
    assert_close(site["fraction"], expected["fractions"])
    assert_close([age["smd"].iloc[0], site["smd"].iloc[0]], [*expected["age_smd"], *expected["site_smd"]])


def test_formatted_table_by_hand():
    """Among the recorded, 2/3 and 1/4 smoke: the SMD is (5/12) / sqrt((2/9 + 3/16) / 2)."""
    X = pd.DataFrame({"arm": [0, 0, 0, 0, 1, 1, 1, 1], "smoker": [1, 1, 0, None, 1, 0, 0, 0]})
    table = ol.describe_covariates(X, by="arm").loc["smoker"]
    assert list(table.columns) == ["arm=0 (n = 4)", "arm=1 (n = 4)", "All (n = 8)", "smd"]
    assert table.loc["1"].tolist()[:3] == ["2 (66.7%)", "1 (25.0%)", "3 (42.9%)"]
    assert table.loc["missing"].tolist()[:3] == ["1", "0", "1"]
    assert_close(table["smd"].iloc[0], 5 / 12 / np.sqrt((2 / 9 + 3 / 16) / 2))


def test_several_groups_have_the_largest_pairwise_difference_and_the_reference_first():
    X = {"arm": list("aaabbbccc"), "x": [1, 2, 3, 2, 3, 4, 5, 6, 7]}
    table = ol.describe_covariates(X, "arm", reference={"arm": "c"})
    assert [name[0] for name in table.columns[:3]] == ["c", "a", "b"]
    assert_close(table["smd"].iloc[0], 4)


@given(st.lists(st.integers(0, 4), min_size=12, max_size=12).filter(lambda counts: all(counts[:6])))
def test_frequency_weights_equal_repeated_rows(counts):
    X = pd.DataFrame({"arm": list("ab") * 6, "x": np.sin(np.arange(12)), "stage": ["I", "II", "III"] * 4})
    weighted = ol.describe_covariates(X, "arm", sample_weight=counts, formatted=False)
    repeated = ol.describe_covariates(X.loc[X.index.repeat(counts)], "arm", formatted=False)
    pd.testing.assert_frame_equal(weighted, repeated)


def test_degenerate_columns_are_described():
    X = pd.DataFrame({"arm": list("aaabbb"), "constant": 1.0, "empty": np.nan, "copy": list("xxxyyy")})
    table = ol.describe_covariates(X.assign(partial=[1.0, 2.0, 4.0, None, None, None]), "arm")
    assert_close(table["smd"].groupby("covariate", sort=False).first(), [0, np.nan, np.inf, np.nan])
    assert table.loc[("partial", "missing")].tolist()[:3] == ["0", "3", "3"]
    assert list(ol.describe_covariates(X).columns) == ["All (n = 6)"]


@pytest.mark.parametrize(
    ("by", "message"), [("group", "no column 'group' for by"), ("arm", "'arm' is missing in row 3"), ("age", "groups")]
)
def test_invalid_groups_are_named(by, message):
    table = simulate_trial()[["arm", "age"]]
    table.loc[2, "arm"] = None
    with pytest.raises(ol.InputError, match=message):
        ol.describe_covariates(table, by)
