"""A default model file describes no level or stratum that has fewer than five subjects."""

import json
import subprocess
import sys
import zipfile
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from support import ROOT, build_table_b, get_data_file

import outlast as ol
from outlast.models.regression.survival import SurvivalRegression

pytestmark = pytest.mark.filterwarnings("ignore::outlast.PrivacyWarning", "ignore::outlast.OutlastWarning")

ROW_COUNT = 300
NUMBERS = list("abcdefgh")
SUBJECT = 17  # the row of the subject in the small level
TIMES = [0.1, 0.4, 0.9]


@cache
def build_study():
    rng = np.random.default_rng(5)
    table = pd.DataFrame(rng.standard_normal((ROW_COUNT, len(NUMBERS))), columns=NUMBERS)
    table.loc[SUBJECT] = [1.9, -1.4, 0.6, -2.1, 1.2, 0.9, -1.7, 1.5]
    predictor = (table["a"] - 0.7 * table["b"] + 0.4 * table["c"]).to_numpy()
    event_time = rng.exponential(size=ROW_COUNT) * np.exp(-0.6 * predictor)
    censoring_time = rng.uniform(0.5, 4, ROW_COUNT)
    event_time[SUBJECT] = 0.3
    time, event = np.minimum(event_time, censoring_time), event_time < censoring_time
    cured_time = np.where(rng.random(ROW_COUNT) < 0.3, 9.0, np.minimum(event_time, 2.0))
    cured_time[SUBJECT] = 0.3
    response = predictor + 2 * rng.standard_normal(ROW_COUNT)
    outcomes = {
        "survival": ol.Outcome(time, event),
        "competing": ol.Outcome.competing(time, event * rng.integers(1, 3, ROW_COUNT)),
        "cure": ol.Outcome(cured_time, cured_time < 9),
        "interval": ol.Outcome.interval(np.floor(time * 4) / 4, np.where(event, np.ceil(time * 4) / 4, np.nan)),
        "response": response,
        "binary": response > 0,
        "ordinal": np.digitize(response, [-1, 1]),
        "count": np.floor(np.exp(1 + response / 4)),
    }
    return table.assign(group=rng.choice(["m", "n", "o"], ROW_COUNT)), outcomes


def build_table(label="z", rows=(SUBJECT,)):
    """The label "z" sorts last, and "first" becomes the reference level."""
    table = build_study()[0].copy()
    table.loc[list(rows), "group"] = label
    return table


def get_outcome(name):
    return build_study()[1][name]


def save_and_load(model, path, **options):
    model.save(path, **options)
    return ol.load(path)


def read_file(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read("model.json").decode(), safetensors.numpy.load(archive.read("arrays.safetensors"))


def collect_numbers(path):
    text, arrays = read_file(path)
    numbers = []
    json.loads(text, parse_float=lambda token: numbers.append(float(token)))
    return np.concatenate([numbers, *(array.ravel() for array in arrays.values() if array.dtype.kind == "f")])


def generate_candidates(path):
    """Vectors that could be a multiple of a centred row: the rows and columns of each matrix and of its inverse, sums
    and differences of adjacent ones, and the differences between vectors."""
    arrays = [
        np.nan_to_num(array, posinf=0, neginf=0) for array in read_file(path)[1].values() if array.dtype.kind == "f"
    ]
    for matrix in (array for array in arrays if array.ndim == 2 and array.size):
        views = [matrix, matrix.T]
        if matrix.shape[0] == matrix.shape[1]:
            views.append(np.linalg.pinv(matrix))
        for view in views:
            yield from view
            yield from (view[start : start + 3].sum(axis=0) for start in range(min(len(view), 40)))
            yield from np.diff(view[:40], axis=0)
    vectors = [array.ravel() for array in arrays if array.size < 40]
    yield from (first - second for first in vectors for second in vectors if first.shape == second.shape)


def measure_recovery(path, table, rows=(SUBJECT,)):
    """The largest cosine between a candidate and these subjects' mean deviation from the table's means."""
    deviation = (table.loc[list(rows), NUMBERS].mean() - table[NUMBERS].mean()).to_numpy()
    best = 0.0
    for candidate in generate_candidates(path):
        for start in (0, 1):  # an intercept may come first
            part = candidate[start : start + len(NUMBERS)]
            if len(part) == len(NUMBERS) and np.abs(part).max() > 1e-100:
                best = max(best, abs(part @ deviation) / np.linalg.norm(part) / np.linalg.norm(deviation))
    return best


def assert_same_answers(loaded, model, X, interval_tolerance=1e-5):
    pd.testing.assert_frame_equal(loaded.summary(), model.summary(), rtol=1e-9)
    pd.testing.assert_frame_equal(loaded.prediction_table(X), model.prediction_table(X), rtol=1e-9, atol=1e-10)
    assert loaded.notes_ == model.notes_
    if isinstance(model, SurvivalRegression):
        expected = model.predict_survival_function(X, TIMES)
        np.testing.assert_allclose(loaded.predict_survival_function(X, TIMES), expected, atol=1e-10)
    if isinstance(model, SurvivalRegression) and interval_tolerance:
        expected = model.predict_survival_interval(X, TIMES)
        np.testing.assert_allclose(loaded.predict_survival_interval(X, TIMES), expected, atol=interval_tolerance)


def test_the_only_lung_patient_with_ecog_3_cannot_be_read_back(tmp_path):
    lung = pd.read_csv(get_data_file("r_survival/lung.csv"))
    lung = lung[["time", "status", "age", "sex", "ph.karno", "wt.loss", "ph.ecog"]].dropna()
    X, y = lung.iloc[:, 2:], ol.Outcome(lung["time"], lung["status"] == lung["status"].max())
    model, patient = ol.Cox(categorical=["ph.ecog"]).fit(X, y), X[X["ph.ecog"] == 3].iloc[0, :4]

    def reconstruct_row(path):
        text, arrays = read_file(path)
        columns = json.loads(text)["model"]["fitted"]["columns"]
        centre, spread = arrays[columns["centre"]], arrays[columns["imputer"]["covariance_or_factor"]]
        return (centre + spread[-1] * len(X))[:4]

    model.save(tmp_path / "private", keep_private=True)
    np.testing.assert_allclose(reconstruct_row(tmp_path / "private"), patient)
    with pytest.warns(ol.PrivacyWarning, match="'ph.ecog=3'.*keep_private=True"):
        loaded = save_and_load(model, tmp_path / "default")
    assert (np.abs(reconstruct_row(tmp_path / "default") - X.mean()[:4]) < 0.1 * X.std()[:4]).all()
    assert_same_answers(loaded, model, X[X["ph.ecog"] < 3])
    np.testing.assert_allclose(loaded.predict(X), model.predict(X), atol=1e-10)


MODELS = {
    "cox": (ol.Cox(), "survival", {}),
    "cox lasso": (ol.Cox(penalty="lasso", alpha=0.02, unpenalized=["a", "group"]), "survival", {}),
    "cox ridge": (ol.Cox(penalty="ridge", alpha=0.1), "survival", {}),
    "cox interval": (ol.Cox(correction=None), "interval", {}),
    "linear": (ol.Linear(), "response", {}),
    "linear without intercept": (ol.Linear(formula=" + ".join([*NUMBERS, "group - 1"])), "response", {}),
    "logistic": (ol.Logistic(correction=None), "binary", {}),
    "ordinal": (ol.Ordinal(correction=None), "ordinal", {}),
    "poisson": (ol.Poisson(correction=None), "count", {}),
    "weibull": (ol.Parametric(correction=None), "survival", {}),
    "spline": (ol.Parametric("spline", correction=None), "survival", {}),
    "cause-specific": (ol.CauseSpecificCox(correction=None), "competing", {}),
    "fine-gray": (ol.FineGray(correction=None), "competing", {}),
    "cause-specific lasso": (ol.CauseSpecificCox(penalty="lasso", alpha=0.02, unpenalized=["a"]), "competing", {}),
    "fine-gray ridge": (ol.FineGray(penalty="ridge", alpha=0.1), "competing", {}),
    "weibull ridge": (ol.Parametric(penalty="ridge", alpha=0.1), "survival", {}),
    "cure": (ol.CureCox(correction=None), "cure", {}),
    "frailty": (ol.FrailtyCox(correction=None), "survival", {"cluster": np.arange(ROW_COUNT) % 12}),
}


@pytest.mark.parametrize("label", ["z", "first"])
@pytest.mark.parametrize("name", MODELS)
def test_no_regression_reveals_a_one_subject_level(name, label, tmp_path):
    model, outcome, roles = MODELS[name]
    table = build_table(label)
    model.fit(table, get_outcome(outcome), **roles).save(tmp_path / "private", keep_private=True)
    loaded = save_and_load(model, tmp_path / "default")
    assert measure_recovery(tmp_path / "private", table) > 0.9999
    assert measure_recovery(tmp_path / "default", table) < 0.96
    # With correction=None, every default file averages the risk sets' means over blocks of events.
    is_averaged = model.correction is None and name not in ("weibull", "spline")
    assert_same_answers(loaded, model, table.drop(SUBJECT), 0.02 if is_averaged else 1e-5)


@pytest.mark.parametrize("label", ["z", "first"])
def test_the_covariances_with_and_without_a_subject_do_not_differ_by_that_row(label, tmp_path):
    """A one-subject level takes its row out of least squares, while the imputer's covariance includes it."""
    table = build_table(label)[[*NUMBERS, "group"]].replace({"group": {"n": "m", "o": "m"}})
    model = ol.Linear(correction=None).fit(table, get_outcome("response"))
    deviation = (table.loc[SUBJECT, NUMBERS] - table[NUMBERS].mean()).to_numpy(float)

    def measure_cosine(**options):
        model.save(tmp_path / "model", **options)
        text, arrays = read_file(tmp_path / "model")
        fitted = json.loads(text)["model"]["fitted"]
        with_subject = ROW_COUNT * arrays[fitted["columns"]["imputer"]["covariance_or_factor"]][:8, :8]
        without_subject = np.linalg.inv(arrays[fitted["parts"][0]["estimates"]["sampling_covariance"]][1:9, 1:9])
        difference = with_subject - fitted["parameters"]["dispersion"] * without_subject
        return abs(np.linalg.svd(difference)[0][:, 0] @ deviation) / np.linalg.norm(deviation)

    assert measure_cosine(keep_private=True) > 0.9999
    assert measure_cosine() < 0.95


def build_variant(variant):
    """A table in which SUBJECT alone is in some group, and the options that make a column of it."""
    table, is_subject = build_study()[0].copy(), np.arange(ROW_COUNT) == SUBJECT
    terms = " + ".join(NUMBERS)
    if variant == "one-hot reference":
        return pd.get_dummies(build_table("first"), drop_first=True, dtype=float), {}
    if variant.startswith("cell"):
        u = np.arange(ROW_COUNT) % 2
        v = np.where(is_subject, 1, np.arange(ROW_COUNT) // 2 % 2 * (1 - u))
        return table[NUMBERS].assign(u=u, v=v if variant == "cell" else 1 - v), {"formula": f"{terms} + u * v"}
    column, options = {
        "indicator": (1.0 * is_subject, {}),
        "complement": (1.0 - is_subject, {}),
        "dose": (7.5 * is_subject, {}),
        "marker": (np.where(is_subject, np.nan, np.sin(np.arange(ROW_COUNT))), {"missing": "indicator"}),
        "threshold": (np.where(is_subject, 5.0, np.sin(np.arange(ROW_COUNT))), {"formula": f"{terms} + I(w > 3)"}),
        "polynomial": (np.where(is_subject, 3, np.arange(ROW_COUNT) % 3), {"formula": f"{terms} + poly(w, 3)"}),
    }[variant]
    return table[NUMBERS].assign(w=column), options


@pytest.mark.parametrize(
    "variant",
    ["indicator", "complement", "dose", "marker", "threshold", "polynomial", "cell", "cell 0", "one-hot reference"],
)
def test_a_small_group_is_found_however_it_is_encoded(variant, tmp_path):
    table, options = build_variant(variant)
    model = ol.Cox(**options).fit(table, get_outcome("survival"))
    with pytest.warns(ol.PrivacyWarning):
        loaded = save_and_load(model, tmp_path / "default")
    assert measure_recovery(tmp_path / "default", table) < 0.96
    assert_same_answers(loaded, model, table.drop(SUBJECT))
    with pytest.raises(ol.InputError, match="row 18.*keep_private=True"):
        loaded.predict_survival_interval(table, TIMES)


def test_the_mean_of_an_interaction_with_a_small_level_is_left_out(tmp_path):
    rows = [SUBJECT, 40, 90]
    table = build_table(rows=rows)
    model = ol.Cox(formula="b + c + group * a").fit(table, get_outcome("survival"))
    mean = table.loc[rows, "a"].sum() / ROW_COUNT
    model.save(tmp_path / "private", keep_private=True)
    assert np.isclose(collect_numbers(tmp_path / "private"), mean, rtol=1e-6).any()
    loaded = save_and_load(model, tmp_path / "default")
    assert not np.isclose(collect_numbers(tmp_path / "default"), mean, rtol=1e-6).any()
    assert_same_answers(loaded, model, table.drop(rows))


def test_the_mean_of_a_variable_that_three_subjects_have_is_left_out(tmp_path):
    table = build_study()[0].assign(assay=np.nan)
    table.loc[[3, 40, 90], "assay"] = [811.0, 823.0, 859.0]
    model = ol.Cox(missing="indicator").fit(table, get_outcome("survival"))
    loaded = save_and_load(model, tmp_path / "default")
    assert not (np.abs(collect_numbers(tmp_path / "default") - 831) < 30).any()
    assert_same_answers(loaded, model, table[table["assay"].isna()])
    with pytest.raises(ol.InputError, match="'assay' was known for fewer than 5.*keep_private=True"):
        loaded.predict(table)


def test_a_wide_tables_components_do_not_hold_a_subject_with_many_private_variants(tmp_path):
    rng = np.random.default_rng(0)
    common, private = rng.standard_normal((100, 150)), np.zeros((100, 40))
    private[SUBJECT] = 1
    model = ol.Linear(penalty="ridge", alpha=1.0).fit(np.c_[common, private], common[:, 0] + rng.standard_normal(100))

    def measure_correlation(**options):
        model.save(tmp_path / "model", **options)
        text, arrays = read_file(tmp_path / "model")
        loadings = arrays[json.loads(text)["model"]["fitted"]["columns"]["imputer"]["covariance_or_factor"]]
        candidates = np.c_[loadings, loadings @ loadings[-1] + 1e-9 * rng.standard_normal(190)][:150]
        return np.abs(np.corrcoef(common[SUBJECT], candidates.T)[0, 1:]).max()

    assert measure_correlation(keep_private=True) > 0.9
    assert measure_correlation() < 0.3


def test_a_fit_in_chunks_is_redacted_like_one_in_memory(tmp_path):
    table = build_table("first").assign(site=["small site"] * 3 + ["large"] * (ROW_COUNT - 3))
    table.to_parquet(tmp_path / "table.parquet")
    stored = ol.scan_parquet(tmp_path / "table.parquet", chunk_rows=100)
    model = ol.Cox(correction=None).fit(stored, get_outcome("survival"), strata="site")
    loaded = save_and_load(model, tmp_path / "default")
    assert measure_recovery(tmp_path / "default", table) < 0.96
    assert "small site" not in read_file(tmp_path / "default")[0]
    assert_same_answers(loaded, model, table[3:].drop(SUBJECT), 0.02)


@pytest.mark.parametrize(
    ("estimator", "outcome"),
    [(ol.Cox, "survival"), (ol.Parametric, "survival"), (ol.CauseSpecificCox, "competing"), (ol.FineGray, "competing")],
)
@pytest.mark.parametrize("options", [{}, {"penalty": "ridge", "alpha": 0.1}], ids=["unpenalised", "ridge"])
def test_effects_by_period_keep_their_curves(estimator, outcome, options, tmp_path):
    table = build_table("first", [SUBJECT, 40])
    model = estimator(periods={"a": [0.5]}, **options).fit(table, get_outcome(outcome))
    assert_same_answers(save_and_load(model, tmp_path / "default"), model, table.drop([SUBJECT, 40]), 0.005)
    model.save(tmp_path / "private", keep_private=True)
    default, private = (measure_recovery(tmp_path / name, table, [SUBJECT, 40]) for name in ("default", "private"))
    assert default < 0.98 < 0.9999 < private  # later risk sets, which have neither subject, reach 0.96 by chance


@pytest.mark.parametrize("name", ["linear", "logistic", "ordinal", "poisson"])
def test_an_intercept_keeps_only_its_variance(name, tmp_path):
    """Its covariances hold the means of the other rows, which would give the response of a one-subject level."""
    model, outcome, _ = MODELS[name]
    loaded = save_and_load(model.fit(build_table(), get_outcome(outcome)), tmp_path / "default")
    part = loaded.model_.parts[0]
    count = part.estimates.intercept_count
    for estimates in (part.estimates, part.mle):
        assert not estimates.sampling_covariance[:count, count:].any()
    weights = {model.summary().index[0]: 1, "a": 1}
    assert model.contrast(weights)["se"] > 0
    with pytest.raises(ol.InputError, match="keep_private=True"):
        loaded.contrast(weights)


def test_a_note_holds_only_the_row_numbers_that_its_text_shows(tmp_path):
    table = build_study()[0][["a", "b"]]
    table = table.assign(a=table["a"].mask(table.index >= 200))
    weights = np.where(np.arange(ROW_COUNT) // 100 == 1, 0.0, 1.0)
    model = ol.Cox(missing="drop").fit(table, get_outcome("survival"), sample_weight=weights)
    model.save(tmp_path / "default")
    notes = json.loads(read_file(tmp_path / "default")[0])["model"]["fitted"]["notes"]
    assert {"zero_weights", "incomplete_rows"} <= {note["code"] for note in notes}
    for note in notes:
        for value in note["values"].values():
            assert all(str(item) in note["text"] for item in np.atleast_1d(value))


def test_latent_classes_keep_their_curves_and_refuse_intervals(tmp_path):
    table = build_table()[["a", "b", "group"]]
    model = ol.LatentClassCox(2, correction=None, n_starts=1).fit(table, get_outcome("survival"))
    loaded = save_and_load(model, tmp_path / "default")
    assert_same_answers(loaded, model, table, None)
    with pytest.raises(ol.InputError, match="keep_private=True"):
        loaded.predict_survival_interval(table[:3], TIMES)


@pytest.mark.parametrize("estimator", [ol.Cox, ol.Parametric])
@pytest.mark.parametrize("label", ["z", "first"])
def test_what_a_default_file_cannot_do_names_the_option(estimator, label, tmp_path):
    table = build_table(label)
    model = estimator(correction=None).fit(table, get_outcome("survival"))
    loaded, private = save_and_load(model, tmp_path / "a"), save_and_load(model, tmp_path / "b", keep_private=True)
    redacted = {"group=z": 1, "group=n": -1} if label == "z" else {"group=m": 1, "a": 1}
    for query in (
        lambda fit: fit.test("group"),
        lambda fit: fit.contrast(redacted),
        lambda fit: fit.coef_covariance_,
        lambda fit: fit.predict_survival_interval(table, TIMES),
    ):
        np.testing.assert_array_equal(query(private), query(model))
        with pytest.raises(ol.InputError, match=r"keep_private=True \(outlast fit --keep-private\)"):
            query(loaded)
    ordinary = {"group=o": 1, "group=n": -1, "a": 2}
    pd.testing.assert_series_equal(loaded.contrast(ordinary), model.contrast(ordinary))
    pd.testing.assert_series_equal(loaded.test(["a", "b"]), model.test(["a", "b"]))


def test_missing_values_are_still_filled_in(tmp_path):
    table = build_table().assign(d=lambda table: table["a"] + 0.5 * table["d"])
    model = ol.Cox().fit(table, get_outcome("survival"))
    incomplete = table.drop(SUBJECT).assign(a=np.nan)
    difference = save_and_load(model, tmp_path / "default").predict(incomplete) - model.predict(incomplete)
    assert np.sqrt(np.mean(difference**2)) < 0.1 * model.predict(incomplete).std()


@pytest.mark.filterwarnings("error::outlast.PrivacyWarning")
def test_a_level_and_a_stratum_of_five_subjects_are_kept(tmp_path):
    table = build_table(rows=range(5)).assign(site=["s"] * (ROW_COUNT - 5) + ["t"] * 5)
    model = ol.Cox().fit(table, get_outcome("survival"), strata="site")
    loaded = save_and_load(model, tmp_path / "default")
    assert_same_answers(loaded, model, table, 1e-12)
    np.testing.assert_array_equal(loaded.coef_covariance_, model.coef_covariance_)


@pytest.mark.parametrize("role", ["subject", "cluster"])
def test_subjects_are_counted_and_not_rows(role, tmp_path):
    table, y = build_table(rows=range(4)), get_outcome("survival")
    table["site"] = ["large"] * (ROW_COUNT - 4) + ["small site"] * 4
    subject = np.repeat(np.arange(ROW_COUNT), 3)
    part = np.tile(np.arange(3), ROW_COUNT)
    split = ol.Outcome(
        y.time[subject] * (part + 1) / 3,
        y.event[subject] & (part == 2),
        entry=y.time[subject] * part / 3,
        subject=subject if role == "subject" else None,
    )
    model = ol.Cox(correction=None)
    model.fit(table.iloc[subject], split, strata="site", cluster=subject if role == "cluster" else None)
    with pytest.warns(ol.PrivacyWarning, match="'group=z'.*1 stratum"):
        model.save(tmp_path / "default")
    assert measure_recovery(tmp_path / "default", table, range(4)) < 0.96
    assert "small site" not in read_file(tmp_path / "default")[0]


def test_matched_pairs_leave_no_identifier_or_time(tmp_path):
    eyes = pd.read_csv(get_data_file("r_survival/retinopathy.csv"))
    X = eyes[["trt", "risk"]].assign(id="patient " + eyes["id"].astype(str))
    y = ol.Outcome(eyes["futime"], eyes["status"])
    model = ol.Cox().fit(X, y, strata="id")
    with pytest.warns(ol.PrivacyWarning, match="197 strata"):
        loaded = save_and_load(model, tmp_path / "default")
    assert "patient " + str(eyes["id"].iloc[-1]) not in read_file(tmp_path / "default")[0]
    assert not np.isin(collect_numbers(tmp_path / "default"), eyes["futime"][eyes["futime"] % 1 > 0]).any()
    pd.testing.assert_frame_equal(loaded.summary(), model.summary())
    np.testing.assert_array_equal(loaded.predict(X, strata="id"), model.predict(X))
    np.testing.assert_allclose(loaded.residuals(X, y), model.residuals(X, y), atol=1e-12)
    assert loaded.score(X, y) == model.score(X, y)
    with pytest.raises(ol.InputError, match="'id' has a stratum that the model's file lacks.*keep_private=True"):
        loaded.predict_survival_function(X, 12)
    assert_same_answers(save_and_load(model, tmp_path / "private", keep_private=True), model, X, 1e-12)


@pytest.mark.parametrize(
    ("model", "outcome"),
    [
        (ol.Cox(), "survival"),
        (ol.Cox(penalty="ridge", alpha=0.1), "survival"),
        (ol.Cox(formula="1"), "survival"),
        (ol.CauseSpecificCox(), "competing"),
        (ol.CauseSpecificCox(penalty="ridge", alpha=0.1), "competing"),
        (ol.FineGray(), "competing"),
        (ol.FineGray(penalty="lasso", alpha=0.02), "competing"),
    ],
)
def test_only_the_small_stratum_is_omitted(model, outcome, tmp_path):
    y = get_outcome(outcome)
    rows = [SUBJECT + 1, int(y.time.argmax()), int(np.flatnonzero(y.event)[0])]
    table = build_study()[0][["a", "b"]].assign(site=np.resize(["east", "west"], ROW_COUNT))
    table.loc[rows, "site"] = "north"
    loaded = save_and_load(model.fit(table, y, strata="site"), tmp_path / "default")
    assert "north" not in read_file(tmp_path / "default")[0]
    assert not np.isin(collect_numbers(tmp_path / "default"), [*y.time[rows], y.time[y.event].sum()]).any()
    assert_same_answers(loaded, model, table.drop(rows), 1e-9)
    assert loaded.was_fitted_on(y)
    with pytest.raises(ol.InputError, match="keep_private=True"):
        loaded.predict_survival_function(table, TIMES)


STRATIFIED_MODELS = {
    "weibull": (ol.Parametric(), "survival", {}),
    "weibull ridge": (ol.Parametric(penalty="ridge", alpha=0.1), "survival", {}),
    "exponential": (ol.Parametric("exponential", correction=None), "survival", {}),
    "spline": (ol.Parametric("spline", correction=None, df=2), "survival", {}),
    "frailty": (ol.FrailtyCox(correction=None), "survival", {"cluster": np.arange(ROW_COUNT) % 12}),
    "cure": (ol.CureCox(correction=None), "cure", {}),
    "cure ridge": (ol.CureCox(penalty="ridge", alpha=0.1), "cure", {}),
    "frailty lasso": (ol.FrailtyCox(penalty="lasso", alpha=0.02), "survival", {"cluster": np.arange(ROW_COUNT) % 12}),
    "interval": (ol.Cox(correction=None), "interval", {}),
    "interval ridge": (ol.Cox(penalty="ridge", alpha=0.1), "interval", {}),
    "latent class": (ol.LatentClassCox(2, correction=None, n_starts=1), "survival", {}),
}


@pytest.mark.parametrize("name", STRATIFIED_MODELS)
def test_every_survival_model_omits_a_small_stratum_beside_a_small_level(name, tmp_path):
    """The stratum has the first event, which is a boundary knot or a quantile of all the event times."""
    model, outcome, roles = STRATIFIED_MODELS[name]
    y = get_outcome(outcome)
    event_rows = np.flatnonzero(y.event)[y.time[y.event].argsort()]
    rows = list(event_rows[[0, 50, 100, 150]])
    table = build_table().assign(site=np.resize(["east", "west"], ROW_COUNT))
    table.loc[rows, "site"] = "north"
    loaded = save_and_load(model.fit(table, y, strata="site", **roles), tmp_path / "default")
    assert "north" not in read_file(tmp_path / "default")[0]
    assert measure_recovery(tmp_path / "default", table) < 0.96
    if y.lower is None:
        constants = loaded.model_.parameters.constants
        knots = np.exp(constants[0] + constants[1:]) if name == "spline" else []
        assert not np.isclose(
            np.r_[collect_numbers(tmp_path / "default"), knots][:, None], y.time[rows], 1e-12, 0
        ).any()
    tolerance = None if name == "latent class" else 1e-5 if isinstance(model, ol.Parametric) else 0.02
    assert_same_answers(loaded, model, table.drop([*rows, SUBJECT]), tolerance)
    parameters = model.parameter_summary()
    pd.testing.assert_frame_equal(
        loaded.parameter_summary(), parameters.drop([name for name in parameters.index if "north" in name])
    )
    with pytest.raises(ol.InputError, match="keep_private=True"):
        loaded.predict_survival_function(table, TIMES)


@pytest.mark.parametrize("name", ["weibull", "exponential", "frailty", "cure", "latent class"])
def test_a_model_whose_strata_are_all_small_is_saved_without_times(name, tmp_path):
    model, outcome, roles = STRATIFIED_MODELS[name]
    y = get_outcome(outcome)
    table = build_study()[0][["a", "b"]]
    table = table.assign(site=np.argsort(np.argsort(y.event, kind="stable")) % (ROW_COUNT // 4))
    loaded = save_and_load(model.fit(table, y, strata="site", **roles), tmp_path / "default")
    assert not np.isin(collect_numbers(tmp_path / "default"), y.time[y.event & (y.time % 1 > 0)]).any()
    pd.testing.assert_frame_equal(loaded.summary(), model.summary())


def test_a_cure_model_omits_the_last_event_of_a_small_stratum(tmp_path):
    y = get_outcome("survival")
    rows = np.flatnonzero(y.event)[y.time[y.event].argsort()[[0, -1]]]
    table = build_study()[0][["a", "b"]].assign(site="south")
    table.loc[rows, "site"] = "north"
    model = ol.CureCox(correction=None).fit(table, y, strata="site")
    loaded = save_and_load(model, tmp_path / "default")
    assert not loaded.cure_identified_
    assert f"{y.time[rows[-1]]:g}"[:-1] not in read_file(tmp_path / "default")[0]
    table = table.drop(rows)
    times = [*TIMES, np.sort(y.time[y.event])[-2], y.time.max()]
    np.testing.assert_allclose(
        loaded.predict_survival_function(table, times), model.predict_survival_function(table, times), atol=1e-10
    )


@pytest.mark.parametrize("estimator", [ol.KaplanMeier, ol.AalenJohansen, ol.Turnbull])
def test_a_curve_of_four_subjects_is_saved_only_for_private_use(estimator, tmp_path):
    table = build_table_b()
    build = ol.Outcome.competing if estimator is ol.AalenJohansen else ol.Outcome
    y = build(table["time"], table["event"] * np.resize([1, 2 if estimator is ol.AalenJohansen else 1], 14))
    with pytest.raises(ol.InputError, match="fewer than 5 subjects.*keep_private=True"):
        estimator().fit(y[:4]).save(tmp_path / "model")
    assert not (tmp_path / "model").exists()
    assert save_and_load(estimator().fit(y[:4]), tmp_path / "model", keep_private=True).survival(5)[0] == pytest.approx(
        0.75
    )
    assert save_and_load(estimator().fit(y[:5]), tmp_path / "model").survival(5)[0] == pytest.approx(0.8)


def test_saving_a_loaded_model_redacts_it_once(tmp_path):
    model = ol.Cox().fit(build_table(), get_outcome("survival"))
    save_and_load(model, tmp_path / "default").save(tmp_path / "again")
    save_and_load(model, tmp_path / "private", keep_private=True).save(tmp_path / "from private")
    for name in ("again", "from private"):
        np.testing.assert_equal(read_file(tmp_path / name)[1], read_file(tmp_path / "default")[1])


def save_without_group_sizes(model, path):
    """Write the file as format 2 had it: whole, and with no record of its small groups."""
    model.model_ = replace(model.model_, columns=replace(model.model_.columns, small_groups=None))
    return save_and_load(model, path, keep_private=True)


@pytest.mark.filterwarnings("error::outlast.PrivacyWarning")
def test_an_older_stratified_file_is_saved_again_whole(tmp_path):
    model = ol.load(ROOT / "tests" / "fixtures" / "cox-format-1.outlast")
    table = pd.read_csv(ROOT / "tests" / "fixtures" / "cox-format-1.csv")
    pd.testing.assert_frame_equal(
        save_and_load(model, tmp_path / "model").prediction_table(table, TIMES), model.prediction_table(table, TIMES)
    )


@pytest.mark.parametrize("label", ["z", "first"])
def test_an_older_file_loses_its_small_groups_when_saved_again(label, tmp_path):
    table = build_table(label).assign(site=["north"] * 3 + ["south"] * (ROW_COUNT - 3))
    older = save_without_group_sizes(ol.Cox().fit(table, get_outcome("survival"), strata="site"), tmp_path / "older")
    with pytest.warns(ol.PrivacyWarning, match="'group=.*1 stratum"):
        loaded = save_and_load(older, tmp_path / "default")
    assert measure_recovery(tmp_path / "default", table) < 0.96 < measure_recovery(tmp_path / "older", table)
    assert "north" not in read_file(tmp_path / "default")[0]
    assert_same_answers(loaded, older, table.drop([0, 1, 2, SUBJECT]))


def test_an_older_file_is_refused_only_for_a_small_cell(tmp_path):
    table, y = build_table(rows=range(20)), get_outcome("survival")
    table["arm"] = np.resize(["x", "y"], ROW_COUNT)
    older = save_without_group_sizes(ol.Cox(formula="group * arm + a * arm").fit(table, y), tmp_path / "older")
    assert_same_answers(save_and_load(older, tmp_path / "default"), older, table)
    table.loc[2:19, "arm"] = "y"
    older = save_without_group_sizes(ol.Cox(formula="group * arm").fit(table, y), tmp_path / "older")
    with pytest.raises(ol.InputError, match="older file.*keep_private=True"):
        older.save(tmp_path / "default")


def test_a_loaded_model_of_matched_sets_gives_risks_and_is_saved_again(tmp_path):
    table = build_study()[0][["a", "b"]].assign(pair=np.arange(ROW_COUNT) // 2)
    model = ol.Cox().fit(table, get_outcome("survival"), strata="pair")
    loaded = save_and_load(save_and_load(model, tmp_path / "default"), tmp_path / "again")
    predictions = loaded.prediction_table(table)
    np.testing.assert_allclose(predictions["risk"], model.predict(table))
    assert predictions["median"].isna().all()
    with pytest.raises(ol.InputError, match="keep_private=True"):
        loaded.prediction_table(table, TIMES)


def test_predict_leaves_only_a_small_stratum_without_a_median(tmp_path, run_cli):
    table = build_study()[0][["a", "b"]].assign(site=["north"] * 3 + ["south"] * (ROW_COUNT - 3))
    model = ol.Cox().fit(table, get_outcome("survival"), strata="site")
    model.save(tmp_path / "default")
    table.to_csv(tmp_path / "table.csv", index=False)
    result = run_cli("predict", tmp_path / "default", tmp_path / "table.csv", "--out", tmp_path / "risks.csv")
    expected = model.prediction_table(table)
    expected.loc[:2, "median"] = np.nan
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "risks.csv"), expected)
    assert "3 rows" in result.err


def test_the_command_reports_what_it_omitted_and_can_keep_it(tmp_path):
    y = get_outcome("survival")
    table = build_table().assign(time=y.time, event=y.event.astype(int))
    table.to_csv(tmp_path / "table.csv", index=False)

    def run_fit(*options):
        command = [sys.executable, "-m", "outlast", "fit", "table.csv", "--time", "time", "--event", "event", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert "--keep-private" in run_fit("--out", "default")
    assert "--keep-private" not in run_fit("--out", "private", "--keep-private")
    assert measure_recovery(tmp_path / "default", table) < 0.96
    assert measure_recovery(tmp_path / "private", table) > 0.9999


@pytest.mark.parametrize("name", ["cox", "linear", "weibull"])
def test_a_fit_pooled_over_imputations_is_redacted(name, tmp_path):
    model, outcome, _ = MODELS[name]
    table = build_table().assign(extra=np.where(np.arange(ROW_COUNT) % 10 == 0, np.nan, np.sin(np.arange(ROW_COUNT))))
    model = type(model)(imputations=5).fit(table, get_outcome(outcome))
    loaded = save_and_load(model, tmp_path / "default")
    assert measure_recovery(tmp_path / "default", table) < 0.96
    assert_same_answers(loaded, model, table.drop(SUBJECT).dropna())
