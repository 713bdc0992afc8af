"""Files that earlier releases wrote from simulated data, with the answers that those releases gave from them.

They are never regenerated: a change that breaks one needs a migration.
"""

import inspect
import json
from functools import cache
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from support import ROOT, assert_close

import outlast as ol
from outlast.inference.estimates import adjust_false_discovery
from outlast.io.model_files import read_model_file
from outlast.models.regression.survival import SurvivalRegression
from tests.io.stored_answers import compute_answers, get_new_rows

FIXTURES = ROOT / "tests" / "fixtures"
FORMAT_2_ROWS = pd.DataFrame({"a": [-1.0, 0.5, np.nan], "b": [0.3, -0.2, 1.0], "g": ["x", "y", "x"]})
FORMAT_2_TIMES = [0.5, 1]
# The sentences on overfitting are generated from the model, not stored, so they follow the present wording.
REWORDED_PHRASES = frozendict(
    {
        "a textbook fit overstates": "maximum likelihood overstates",
        "This is the textbook fit": "This is the maximum-likelihood fit",
        "strata or offset, every patient gets the overall risk": "offset, every patient gets the overall risk",
        "strata or offset, every patient gets the overall rate": "offset, every observation gets the overall rate",
        "inflates effects over the scale, such as log hazard ratios": "inflates the coefficients divided by the scale",
        "the effects over the scale, such as log hazard ratios": "the coefficients divided by the scale",
    }
)


@cache
def read_json(path):
    return json.loads(path.read_text())


def parametrize_files(pattern):
    paths = sorted(FIXTURES.glob(f"{pattern}/*.outlast"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}-{path.stem}")


def get_tolerance(path, answer_name=None):
    if (path.parent.name, path.stem, answer_name) == ("format-3", "fine-gray", "predict_survival_interval"):
        return 2e-4  # the error of that release's finite differences, where the delta method is now exact
    return 1e-3 if "deep" in path.stem else 1e-7  # networks compute in single precision


def update_wording(text, model):
    for old_phrase, new_phrase in REWORDED_PHRASES.items():
        text = text.replace(old_phrase, new_phrase)
    if isinstance(model, ol.FrailtyCox):
        return text.replace("p-values and baseline", "p-values, frailty variance and baseline")
    return text


def predict_released_interval(model, X, times):
    """Return the interval without the imputation variance, as releases with formats 1 and 2 computed it.

    The present interval must equal it in complete rows, and contain it in the others.
    """
    interval = np.array(model.predict_survival_interval(X, times))
    with patch.object(SurvivalRegression, "_compute_imputation_covariance", return_value=None):
        released_interval = np.array(model.predict_survival_interval(X, times))
    is_complete = X.notna().all(axis=1).to_numpy()
    assert_close(interval[:, is_complete], released_interval[:, is_complete], 1e-12)
    assert (interval[0] <= released_interval[0]).all()
    assert (interval[1] >= released_interval[1]).all()
    return released_interval


def compute_format_2_predictions(model):
    if hasattr(model, "couplings_"):
        return model.contact_scores()
    if not hasattr(model, "recipe_"):
        return model.predict_survival_function(FORMAT_2_ROWS, FORMAT_2_TIMES)
    X = FORMAT_2_ROWS if model.recipe_ is None else ol.ehr.open_cohort(FIXTURES / "cohort-format-1").split("held_out")
    table = model.prediction_table(X, FORMAT_2_TIMES if hasattr(model, "predict_quantile") else ())
    return table.select_dtypes("float").drop(columns="median", errors="ignore")[:3]


def compute_format_2_details(model):
    """Return the summary, couplings, medians, intervals and imputed values, where the model has them."""
    if hasattr(model, "couplings_"):
        return {"couplings": model.couplings_[0], "fields": model.fields_}
    summary = model.summary().select_dtypes("number")
    if type(model).__name__ in ("Parametric", "CureCox"):  # that release wrongly counted the intercept among the tests
        p_values = [model.summary(part=label or None)["p"].to_numpy() for label in model.parts_]
        summary["p_adjusted"] = np.concatenate(list(map(adjust_false_discovery, p_values)))
    details = {"summary": summary.head(6)}
    if hasattr(model, "predict_quantile") and getattr(model, "recipe_", None) is None:
        details["median"] = model.predict_quantile(FORMAT_2_ROWS)
        is_single_network = hasattr(model, "horizon_") and len(model.model_.member_shares) == 1
        if not (is_single_network or getattr(model, "penalty_", None)):
            details["interval"] = predict_released_interval(model, FORMAT_2_ROWS, FORMAT_2_TIMES)
    if hasattr(model, "impute"):
        details["imputed"] = model.impute(FORMAT_2_ROWS.assign(b=np.nan))[["a", "b"]]
    return details


@pytest.mark.parametrize(
    ("kind", "column", "tolerance"), [("cox", "survival", 1e-9), ("deep", "deep", 1e-3), ("latent", "latent", 1e-3)]
)
def test_format_1_model_gives_its_stored_answers(kind, column, tolerance):
    """A Cox model with a formula, strata and periods, and two small ensembles."""
    model = ol.load(FIXTURES / f"{kind}-format-1.outlast")
    expected = pd.read_csv(FIXTURES / "cox-format-1.csv")
    assert_close(model.predict_survival_function(expected, 0.5)[:, 0], expected[column], tolerance)
    if kind == "cox":
        assert_close(predict_released_interval(model, expected, 0.5)[0][:, 0], expected["lower"], tolerance)


def test_format_1_kaplan_meier_curve_equals_r():
    """The curve of table A."""
    table = ol.load(FIXTURES / "kaplan-meier-format-1.outlast").summary([5, 8, 13])
    assert_close(table[["survival", "se"]].T, [[0.7403846, 0.4997596, 0.1561749], [0.1120762, 0.1374951, 0.1299502]])


@parametrize_files("format-2")
def test_format_2_model_gives_its_stored_answers(path):
    model = ol.load(path)
    expected = dict(read_json(path.with_name("further-answers.json"))[path.stem])
    predictions = read_json(path.with_name("answers.json")).get(path.stem) or expected.pop("answers")
    tolerance = get_tolerance(path)
    np.testing.assert_allclose(np.ravel(compute_format_2_predictions(model)), predictions, rtol=tolerance, atol=1e-9)
    details = compute_format_2_details(model)
    assert details.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(np.ravel(details[name]), values, rtol=max(tolerance, 1e-6), atol=1e-9, err_msg=name)


@parametrize_files("format-[3-9]")
def test_model_gives_its_stored_answers(path, tmp_path):
    """Also after it is saved again in the current format."""
    expected = read_json(path.with_name("answers.json"))[path.stem]
    cohort_version = 2 if path.parent.name < "format-6" else 3
    ol.load(path).save(tmp_path / "model", keep_private=True)
    for model in map(ol.load, (path, tmp_path / "model")):
        assert {name: model.get_params()[name] for name in expected["options"]} == expected["options"]
        assert " ".join(map(str, getattr(model, "notes_", ()))) == update_wording(" ".join(expected["notes"]), model)
        answers = compute_answers(model, get_new_rows(model, FIXTURES / f"cohort-format-{cohort_version}"))
        for name, values in expected["answers"].items():
            if values is None:
                assert answers.get(name) is None, f"{name} should still be refused"
            else:
                np.testing.assert_allclose(
                    answers[name], values, rtol=get_tolerance(path, name), atol=1e-9, err_msg=name
                )


def test_format_4_parts_get_the_source_of_their_predictions():
    models = {path.stem: ol.load(path) for path in FIXTURES.glob("format-4/cox*.outlast")}
    answers = read_json(FIXTURES / "format-4" / "answers.json")
    expected = {name for name in models if "use a ridge fit" in " ".join(answers[name]["notes"])}
    assert expected
    assert {name for name, model in models.items() if model.model_.parts[0].predictor_kind == "ridge"} == expected


def test_every_estimator_has_a_stored_model():
    classes = {name: value for name in ol.__all__ if inspect.isclass(value := getattr(ol, name))}
    stored_tags = {read_model_file(path).kind for path in FIXTURES.glob("format-*/*.outlast")}
    assert stored_tags == {name for name, value in classes.items() if hasattr(value, "fit")}


@pytest.mark.parametrize(("format_version", "subject_count"), [(1, 150), (2, 90), (3, 90)])
def test_stored_cohort_opens_whole(format_version, subject_count):
    cohort = ol.ehr.open_cohort(FIXTURES / f"cohort-format-{format_version}")
    assert len(cohort.subjects) == subject_count
    assert len(cohort) == cohort.attrition["rows"].iloc[-1]
    assert cohort.covariates().shape == (len(cohort), len(cohort.vocabulary.names))
    assert len(cohort.features.merge(cohort.rows)) == len(cohort.features) > len(cohort)


def test_stored_cohort_refits_to_the_stored_log_likelihood():
    expected = read_json(FIXTURES / "format-3" / "answers.json")["cox-cohort"]["answers"]
    model = ol.Cox().fit(ol.ehr.open_cohort(FIXTURES / "cohort-format-2"))
    assert_close([model.n_rows_, model.log_likelihood_], expected["n_rows_"] + expected["log_likelihood_"], 1e-8)
