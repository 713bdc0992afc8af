"""Format 3 to 4: one record replaces those of the Cox models, the generalised linear models and the other regressions.

Format 3 stored some facts only in the text of notes, so these functions read that text.
"""

import numpy as np

from outlast.io.model_files.migrations.format3 import RecordMigration, RecordMigrations, migrate_note, rename_keys
from outlast.io.model_files.records import Record

SUBSAMPLING_PREFIX = "It resamples the study's own patients"
INTERVAL_CENSORING_PREFIX = "Times are interval-censored."
MAX_INTERCEPT_VARIANCE_RATIO = 1e6

# The values that reproduce a model from before these options existed.
PENALTY_OPTIONS = frozendict(penalty=None, alpha="auto", l1_ratio=0.5, unpenalized=None)
RIDGE_THEORY_OPTIONS = frozendict(covariance=None, randomized=None)
PERIOD_OPTIONS = frozendict(periods=None)


def _migrate_columns(columns: Record) -> Record:
    """A file without `binary` has only the moments, which a continuous column can share."""
    if columns["binary"] is None:
        mean = columns["centre"]
        has_binary_variance = np.isclose(columns["filler"]["variance"], mean % 1 * (1 - mean % 1), rtol=0.05, atol=1e-4)
        columns = columns | {"binary": (mean > 0) & (mean < 2) & has_binary_variance}
    return rename_keys(filler="imputer", kept="indices", binary="is_binary")(columns)


def _migrate_estimates(estimates: Record) -> Record:
    rename = rename_keys(sampling="sampling_covariance", infinite="is_infinite", withheld="redacted_directions")
    return rename(estimates) | {"intercept_count": 0}


def _migrate_overfitting(overfitting: Record) -> Record:
    return overfitting | {"is_subsampled": overfitting["assumptions"].startswith(SUBSAMPLING_PREFIX)}


def _migrate_note(text: str) -> Record:
    return migrate_note(text, "interval_censoring" if text.startswith(INTERVAL_CENSORING_PREFIX) else "text")


def _migrate_law(law: Record) -> Record:
    return rename_keys(own="nuisance", fixed="constants")(law) | {"dispersion": 1.0}


def _build_parameters(coef: np.ndarray, **values: object) -> Record:
    defaults = {
        "nuisance": np.zeros(0),
        "covariance": np.zeros((0, 0)),
        "grids": [],
        "baselines": [],
        "constants": np.zeros(0),
        "dispersion": 1.0,
    }
    return {"coef": coef[None]} | defaults | values


def _compute_covariance(estimates: Record) -> np.ndarray:
    """It is empty for a penalised fit."""
    sampling, coef = estimates["sampling_covariance"], estimates["coef"]
    return sampling + estimates["kappa_variance"] * np.outer(coef, coef) if sampling.size else np.zeros((0, 0))


def _build_result(model: Record, **values: object) -> Record:
    """Return the new record of any old `model`, with `values` for the keys that depend on its type."""
    empty = np.zeros(0)
    auxiliary = {
        "coef": empty,
        "sampling_covariance": np.zeros((0, 0)),
        "kappa_variance": 0.0,
        "skew": empty,
        "df": empty,
        "is_infinite": np.zeros(0, bool),
        "redacted_directions": None,
        "intercept_count": 0,
    }
    defaults = {
        "target": None,
        "auxiliary": auxiliary,
        "score_model": None,
        "period_shares": np.ones(1),
        "typical_times": empty,
        "null_log_likelihood": np.nan,
        "statistics": {},
    }
    copied = {key: model[key] for key in ("columns", "roles", "robust", "counts", *defaults) if key in model}
    return defaults | copied | {"notes": list(map(_migrate_note, model["notes"]))} | values


def _build_only_part(model: Record, estimates: Record, mle: Record) -> Record:
    return {
        "label": "",
        "indices": model["columns"]["indices"],
        "estimates": estimates,
        "mle": mle,
        "tested": model["inference"]["tested"],
        "overfitting": model["overfitting"],
        "shrinkage": model["predictor"]["shrinkage"],
        "alpha": model["predictor"]["alpha"],
        "path": model["path"],
        "event_count": model["counts"]["patient_events"],
    }


def _migrate_cox(content: Record) -> Record:
    model = content["fitted"]
    inference, predictor = model["inference"], model["predictor"]
    estimates, error = inference["estimates"], predictor["error"]

    def build_parameters(coef: np.ndarray, baseline: Record, covariance: np.ndarray) -> Record:
        return _build_parameters(coef, covariance=covariance, grids=[model["grid"]], baselines=[baseline])

    predictor_baseline = {
        "steps": predictor["steps"],
        "variance": np.zeros(0),
        "means": np.zeros((0, 0)),
        "block_indices": np.zeros(0, np.intp),
        "event_counts": np.zeros(0, np.intp),
    }
    result = _build_result(
        model,
        parts=[_build_only_part(model, estimates, inference["textbook"])],
        parameters=build_parameters(estimates["coef"], inference["baseline"], _compute_covariance(estimates)),
        predictor=build_parameters(predictor["coef"], predictor_baseline, np.zeros((0, 0))),
        score_model=error and build_parameters(np.ones(1), error["baseline"], np.array([[error["slope_variance"]]])),
        period_shares=predictor["period_shares"],
        log_likelihood=inference["log_likelihood"],
    )
    options = content["options"]
    if not any(note["code"] == "interval_censoring" for note in result["notes"]):
        options = options | {"ties": "efron" if model["efron"] else "breslow"}
    return content | {"options": options, "fitted": result}


def _prepend_intercepts(estimates: Record, intercepts: Record) -> Record:
    """The intercepts' error was stored as one of their `own`, less `drift` times the coefficients' error.

    `shared` is the covariance of that own error with the coefficients. A redacted file has `infinite`, and no `drift`.
    """
    count, width = len(intercepts["values"]), len(estimates["coef"])
    sampling, withheld = estimates["sampling_covariance"], estimates["redacted_directions"]
    infinite = np.full(count, 2 * estimates["is_infinite"].sum() > width)
    if intercepts["own"].size:
        own, drift, shared = intercepts["own"], intercepts["drift"], intercepts["shared"]
        cross = shared - drift @ _compute_covariance(estimates)
        variance = own - cross @ drift.T - drift @ shared.T
        sampling = np.block([[variance, cross], [cross.T, sampling]])
        if estimates["is_infinite"].any():
            infinite |= variance.diagonal() > MAX_INTERCEPT_VARIANCE_RATIO * (1 + own.diagonal())
    if intercepts["infinite"] is not None:
        infinite |= intercepts["infinite"]
        directions = np.zeros((width, 0)) if withheld is None else withheld
        withheld = np.hstack([np.eye(count + width, count), np.pad(directions, ((count, 0), (0, 0)))])
    return estimates | {
        "coef": np.append(intercepts["values"], estimates["coef"]),
        "sampling_covariance": sampling,
        "skew": np.append(np.zeros(count), estimates["skew"]),
        "df": np.append(np.full(count, np.median(estimates["df"]) if width else intercepts["df"]), estimates["df"]),
        "is_infinite": np.append(infinite, estimates["is_infinite"]),
        "redacted_directions": withheld,
        "intercept_count": count,
    }


def _migrate_glm(content: Record, intercept_sign: int = 1) -> Record:
    """`intercept_sign` is the change in the intercepts that is equivalent to adding 1 to the linear predictor."""
    model = content["fitted"]
    columns, inference, predictor = model["columns"], model["inference"], model["predictor"]
    estimates, mle = inference["estimates"], inference["textbook"]
    coef = estimates["coef"]
    centred_intercepts = predictor["intercepts"]
    if columns["encoder"]["intercept"]:
        mean_predictor = columns["centre"][columns["indices"]] @ coef + model["roles"]["offset_centre"]
        centred_intercepts = inference["intercepts"]["values"] + intercept_sign * mean_predictor
        estimates = _prepend_intercepts(estimates, inference["intercepts"])
        mle = _prepend_intercepts(mle, inference["textbook_intercepts"])
    shared = {"constants": model["shares"], "dispersion": 1.0 if model["target"]["labels"] else model["noise"] ** 2}
    result = _build_result(
        model,
        parts=[_build_only_part(model, estimates, mle)],
        parameters=_build_parameters(coef, nuisance=centred_intercepts, **shared),
        predictor=_build_parameters(predictor["coef"], nuisance=predictor["intercepts"], **shared),
        log_likelihood=inference["log_likelihood"],
    )
    return content | {"fitted": result}


def _migrate_part(part: Record, label: str, total_event_count: int) -> Record:
    """Only a cause had an event count of its own. An intercept showed only in the length of the estimates."""
    intercepts = {"intercept_count": len(part["estimates"]["coef"]) - len(part["kept"])}
    mle = part["textbook"]
    if not mle["sampling_covariance"].size:  # the summary of a penalised part had no uncorrected coefficients
        mle = mle | {"coef": np.full_like(mle["coef"], np.nan)}
    return {
        "label": label,
        "indices": part["kept"],
        "estimates": part["estimates"] | intercepts,
        "mle": mle | intercepts,
        "tested": None,
        "overfitting": part["overfitting"],
        "shrinkage": part["shrinkage"],
        "alpha": part["alpha"],
        "path": None,
        "event_count": part["events"] or total_event_count,
    }


def _migrate_general_model(model: Record) -> Record:
    pairs = zip(model["parts"], model["labels"], strict=True)
    return _build_result(
        model,
        parts=[_migrate_part(part, label, model["counts"]["patient_events"]) for part, label in pairs],
        parameters=model["law"],
        predictor=model["predictor"],
        score_model=model["on_scores"],
        log_likelihood=model["log_likelihood"],
        statistics=model["findings"],
    )


def _move_distribution_to_options(content: Record) -> Record:
    """The fitted distribution was the first key of `findings`, and the option could have been changed since."""
    statistics = dict(content["fitted"]["statistics"])
    distribution = next(iter(statistics))
    del statistics[distribution]
    return content | {
        "options": content["options"] | {"distribution": distribution},
        "fitted": content["fitted"] | {"statistics": statistics},
    }


def _migrate_fine_gray(content: Record) -> Record:
    result = content["fitted"]
    is_efron = content["options"]["ties"] == "efron" or any("Efron's rule" in note["text"] for note in result["notes"])
    return content | {"fitted": result | {"statistics": result["statistics"] | {"efron": float(is_efron)}}}


def _add_options(defaults: frozendict[str, object]) -> RecordMigration:
    return lambda options: dict(defaults) | options


RECORD_MIGRATIONS: RecordMigrations = frozendict(
    Baseline=rename_keys(block="block_indices", events="event_counts"),
    CauseSpecificCoxOptions=_add_options(PENALTY_OPTIONS | RIDGE_THEORY_OPTIONS | PERIOD_OPTIONS),
    Columns=_migrate_columns,
    Counts=rename_keys(events="event_rows", counted_events="patient_events", incomplete="incomplete_rows"),
    Cox=_migrate_cox,
    CureCoxOptions=_add_options(PENALTY_OPTIONS),
    Estimates=_migrate_estimates,
    FineGray=_migrate_fine_gray,
    FineGrayOptions=_add_options(PENALTY_OPTIONS | PERIOD_OPTIONS),
    FrailtyCox=_move_distribution_to_options,
    FrailtyCoxOptions=_add_options(PENALTY_OPTIONS | PERIOD_OPTIONS | {"robust": False}),
    GeneralModel=_migrate_general_model,
    Law=_migrate_law,
    Linear=_migrate_glm,
    Logistic=_migrate_glm,
    Ordinal=lambda content: _migrate_glm(content, intercept_sign=-1),
    Overfitting=_migrate_overfitting,
    Parametric=_move_distribution_to_options,
    ParametricOptions=_add_options(PENALTY_OPTIONS | RIDGE_THEORY_OPTIONS | PERIOD_OPTIONS),
    Periods=rename_keys(active="is_active"),
    Target=rename_keys(kind="dtype_kind"),
)
