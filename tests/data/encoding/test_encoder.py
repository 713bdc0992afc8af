"""The encoder: table types, column types, and invalid input."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import TABLE_A_COEF, assert_close

import outlast as ol
from outlast.data.encoding import Frame, fit_encoder


def encode_table(table, formula=None, **options):
    encoder, values, _ = fit_encoder(Frame(table), formula, **options)
    return pd.DataFrame(encoder.build_design(values), columns=encoder.column_names)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda X: pl.from_pandas(X).with_columns(pl.col("group").cast(pl.Categorical)),
        pa.Table.from_pandas,
        lambda X: X.to_numpy(),
        lambda X: X.to_dict("list"),
        lambda X: X.convert_dtypes(),
        lambda X: X.astype({"x": str, "group": "category"}),
        lambda X: np.asfortranarray(pd.get_dummies(X, drop_first=True).to_numpy(float)),
    ],
)
def test_every_table_type_gives_the_same_fit(table_a, convert):
    X = convert(table_a[["x", "group"]])
    model = ol.Cox(correction=None).fit(X, ol.Outcome(table_a.time, table_a.event))
    assert_close(model.coef_, TABLE_A_COEF)
    assert_close(np.diff(model.predict(X)[[3, 6]]), [0.5 * TABLE_A_COEF[0]])


def test_column_types_are_inferred():
    table = pd.DataFrame({
        "flag": [True, False, None],
        "grade": pd.Categorical(["high", "low", None], ["low", "middle", "high"]),
        "dose": [10, 2, 2.5],
    })  # fmt: skip
    expected = {"flag": [1, 0, np.nan], "grade=high": [1, 0, np.nan], "dose=2.5": [0, 0, 1.0], "dose=10": [1.0, 0, 0]}
    pd.testing.assert_frame_equal(encode_table(table, categorical=["dose"]), pd.DataFrame(expected))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("x * g", {"x": [1, 4], "g=b": [0, 1], "x:g=b": [0, 4]}),
        ("x:g", {"x:g=a": [1, 0], "x:g=b": [0, 4]}),
        ("~ . - g", {"x": [1, 4], "body mass": [9, 16]}),
        ("I(x^2 - 1) + sqrt(`body mass`)", {"I(x ^ 2 - 1)": [0, 15], "sqrt(`body mass`)": [3, 4]}),
        ("center(X) + C(`body mass`)", {"center(X)": [-1.5, 1.5], "body mass=16": [0, 1]}),
    ],
)
def test_formula_gives_the_expected_columns(formula, expected):
    assert encode_table({"x": [1, 4], "g": ["a", "b"], "body mass": [9, 16]}, formula).to_dict("list") == expected


def test_natural_spline_keeps_its_knots_and_extrapolates_linearly():
    encoder, _, _ = fit_encoder(Frame({"x": np.arange(11.0)}), "ns(x, knots=[3, 7])")
    assert encoder.terms[0].factors[0].parameters == (0, 3, 7, 10)
    np.testing.assert_allclose(np.diff(encoder.build_design(np.array([[10.0], [15], [20]])), 2, axis=0), 0, atol=1e-12)


@pytest.mark.parametrize(
    "formula",
    [
        "__import__('pathlib').Path('marker').touch()",
        "I(open('marker', 'w'))",
        "{open('marker', 'w')}",
        "ns(x, df=open('marker', 'w'))",
        "np.save('marker', x)",
        "I(x.__class__)",
        "I([y for y in x])",
        "log(x, out=x)",
        "x +",
        "time ~ x",
        "x | x",
        "1",
        "(x + x)^99",
    ],
)
def test_a_formula_cannot_run_code(formula, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ol.InputError):
        encode_table({"x": [1.0, 2, 3]}, formula)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ([*np.arange(399) / 7, "pending"], {}, "'v' should hold numbers.*'pending' in row 400.*categorical"),
        (["1", "0"] * 20 + ["?"], {}, "'v' should hold numbers.*row 41"),
        (["<0.1"] * 60 + [str(i) for i in range(40)], {}, "'v' should hold numbers.*'<0.1'"),
        (["1,500", "2,500"] * 9, {}, "--decimal"),
        ([f"patient {i}" for i in range(30)], {}, "'v' has 30 different texts.*--drop v"),
        (["male", "female", "Male"], {}, "'v' has 'Male', and also 'male' in row 1"),
        (["male", "female", "male."], {}, "'v' has 'male', and also 'male.' in row 3"),
        (pd.date_range("2020-01-01", periods=3), {}, "'v' holds dates"),
        ([1, 0, 2], {"formula": "log(v)"}, "'log.v.' is infinite or undefined in row 2"),
        ([1, 1e200], {}, "'v' is past the limit.*row 2"),
        (["a", "b"], {"reference": {"v": "c"}}, "'v' has no level 'c'"),
        (["a", "b"], {"formula": "w"}, "no column 'w'"),
    ],
)
def test_invalid_column_is_rejected(column, options, message):
    with pytest.raises(ol.InputError, match=message):
        encode_table({"v": column}, **options)


def test_declared_levels_may_differ_by_case():
    assert list(encode_table({"v": ["AA", "Aa", "aa"]}, categorical=["v"])) == ["v=Aa", "v=aa"]


def test_integer_column_labels_are_matched_by_name():
    table = pd.DataFrame([[1.0, 2.0], [3.0, 5.0]])
    assert (fit_encoder(Frame(table))[0].read_values(Frame(table[[1, 0]])) == table.to_numpy()).all()
