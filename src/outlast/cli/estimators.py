"""Build an estimator from command-line options. Its signatures determine which options it accepts."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer
lazy import pandas as pd

import outlast as ol
from outlast.cli import options
from outlast.cli.options import FileOptions, Text, Texts, option
from outlast.errors import InputError, check_option
from outlast.models.registry import MODELS
lazy from outlast.models.deep.estimator import DeepEstimator
lazy from outlast.models.glm.base import GlmRegression
lazy from outlast.models.glm.classifiers import Classifier
lazy from outlast.models.regression.distribution import RegressionDistribution
lazy from outlast.models.regression.survival import SurvivalRegression

type Model = SurvivalRegression[RegressionDistribution] | GlmRegression | DeepEstimator

MODELS_BY_NAME = frozendict({spec.command: spec for spec in MODELS.values() if spec.command})

# The keywords of a constructor or of `fit` whose option has another name.
_OPTION_NAMES = frozendict(
    n_classes="classes",
    classes="levels",
    sample_weight="weights",
    random_state="seed",
    blocks="block",
    time_splines="time_spline",
)


@dataclass(frozen=True)
class EstimatorOptions:
    """The options that set parameters of an estimator's constructor."""

    formula: options.Formula = None
    reference: options.Reference = None
    periods: Annotated[Texts, option("TERM=T1,T2", "Let an effect change at these times. Repeatable.")] = None
    time_spline: Annotated[Texts, option("TERM", "Let an effect change smoothly with time. Repeatable.")] = None
    time_knots: Annotated[Text, option("N|T1,T2|auto", "The knots of --time-spline; by default 4.")] = None
    missing: options.Missing = None
    imputations: Annotated[Text, option("M", "The number of imputations; by default 'auto'.")] = None
    auxiliary: Annotated[Texts, option("COL", "A column used only for imputation. Repeatable.")] = None
    correction: Annotated[Text, option("auto|replica|bootstrap|none", "'none' gives maximum likelihood.")] = None
    penalty: Annotated[Text, option("NAME", "auto (only if needed), spike-slab, ridge, lasso, elasticnet or none.")] = (
        None
    )
    alpha: Annotated[Text, option("X", "The penalty's strength, or 'unbiased'. By default it is tuned.")] = None
    l1_ratio: Annotated[float | None, option("X", "The lasso's proportion of an elastic net; by default 0.5.")] = None
    unpenalized: Annotated[Texts, option("COL", "A covariate to test, not shrink. Repeatable.")] = None
    randomized: Annotated[Texts, option("COL", "An unpenalised covariate that was assigned at random.")] = None
    block: Annotated[
        Texts, option("NAME=PATTERN,...", "Columns with a prior of their own, as in rna=ENSG*. Repeatable.")
    ] = None
    covariance: Annotated[Path | None, option("TABLE", "The covariates' population covariance, if known.")] = None
    ties: Annotated[Text, option("efron|breslow|exact", "The method for tied event times.")] = None
    robust: Annotated[bool, typer.Option("--robust", help="Always use sandwich standard errors.")] = False
    likelihood: Annotated[Text, option("NAME", "A network's output: categorical, flow, weibull, ...")] = None
    preset: Annotated[Text, option("paper", "A named set of a network's hyperparameters.")] = None
    checkpoint: Annotated[Path | None, option("FILE", "Save the training state here, to resume from.")] = None
    distribution: Annotated[
        Text, option("NAME", "Of the event time or frailty: weibull, gengamma, gompertz, gamma, ...")
    ] = None
    df: Annotated[int | None, option("N", "The degrees of freedom of a spline baseline.")] = None
    cause: Annotated[Text, option("V", "The competing cause to model; by default 1.")] = None
    classes: Annotated[Text, option("K", "The number of latent classes. By default BIC chooses.")] = None
    link: Annotated[Text, option("loglog|cloglog|logit", "The link function.")] = None
    levels: options.Levels = None
    seed: options.Seed = 0
    param: Annotated[Texts, option("NAME=VALUE", "Any other parameter of the model, as text or JSON. Repeatable.")] = (
        None
    )

    def parse_parameters(self, file: FileOptions) -> dict[str, object]:
        """Return the constructor's arguments by keyword. None means that the user did not set one."""
        values = vars(self).copy()
        periods = options.parse_assignments(self.periods, "--periods", "TERM=T1,T2")
        values |= {
            "reference": options.parse_references(self.reference) or None,
            "periods": {term: options.parse_times(text, "--periods") for term, text in periods.items()} or None,
            "time_spline": list(self.time_spline or ()) or None,
            "time_knots": _parse_time_knots(self.time_knots),
            "imputations": _parse_number_or_keyword(self.imputations, int),
            "correction": self.correction and self.correction.lower(),
            "penalty": self.penalty and self.penalty.lower(),
            "alpha": _parse_number_or_keyword(self.alpha, float),
            "block": _parse_blocks(self.block),
            "covariance": self.covariance and _read_covariance(self.covariance, file),
            "robust": self.robust or None,
            "classes": _parse_number_or_keyword(self.classes, int),
            "levels": options.parse_levels(self.levels),
        }
        keywords = {name: keyword for keyword, name in _OPTION_NAMES.items()}
        return {keywords.get(name, name): value for name, value in values.items() if name != "param"}


def build_estimator(name: str, parameters: Mapping[str, object], *, strict: bool = True) -> Model:
    """Build the model `name` from the `parameters` that are not None.

    A parameter that its constructor lacks raises InputError if `strict`, and is ignored otherwise.
    """
    check_option("--model", name, tuple(MODELS_BY_NAME))
    estimator = MODELS_BY_NAME[name].import_class()()
    for keyword, value in options.drop_unset(parameters).items():
        if keyword in estimator.get_params():
            is_none = keyword in ("correction", "penalty") and value == "none"
            estimator.set_params(**{keyword: None if is_none else value})
        elif strict:
            raise _build_option_error(keyword, name)
    return estimator


def configure_outcome(estimator: Model, name: str, outcome: Text, follow_up: options.FollowUpOptions) -> None:
    """Check that --outcome is set if and only if `estimator` takes it, and then pass --event-value to `estimator`."""
    takes_outcome = isinstance(estimator, GlmRegression)
    if takes_outcome != (outcome is not None):
        expected = "--outcome instead of --time and --event" if takes_outcome else "--time and --event, not --outcome"
        raise InputError(f"--model {name} takes {expected}.")
    if takes_outcome and follow_up.event_value:
        if "event_value" not in estimator.get_params():
            raise _build_option_error("event_value", name)
        if len(follow_up.event_value) > 1:
            raise InputError("A binary outcome takes one --event-value.")
        estimator.set_params(event_value=follow_up.event_value[0])


def add_numeric_outcome(
    covariates: options.CovariateOptions, estimator: Model, outcome: Text
) -> options.CovariateOptions:
    """Add `outcome` to the columns that are read as numbers despite any value labels, unless it holds classes."""
    if outcome is None or isinstance(estimator, Classifier):
        return covariates
    return replace(covariates, codes=[*(covariates.codes or ()), outcome])


def requires_competing_risks(estimator: Model) -> bool:
    return getattr(estimator, "requires_competing_risks", False)


def set_extra_parameters(estimator: Model, name: str, assignments: Texts) -> None:
    """Apply the values of --param. Each is parsed as JSON if it is valid JSON, and is otherwise text."""
    for keyword, text in options.parse_assignments(assignments, "--param", "NAME=VALUE").items():
        if keyword not in estimator.get_params():
            raise InputError(
                f"--model {name} has no parameter {keyword!r}; it has {', '.join(estimator.get_params())}."
            )
        if keyword == "checkpoint":  # an output, whose path must be validated
            raise InputError("Use --checkpoint FILE instead of --param checkpoint=FILE.")
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            value = text
        estimator.set_params(**{keyword: value})


def build_role_arguments(estimator: Model, name: str, roles: Mapping[str, str]) -> dict[str, str]:
    """Return `roles` as keyword arguments of `estimator.fit`, which may take the clusters as `groups`."""
    accepted = inspect.signature(estimator.fit).parameters
    arguments = dict(roles)
    if "cluster" in arguments and "groups" in accepted:
        arguments["groups"] = arguments.pop("cluster")
    if unexpected := [keyword for keyword in arguments if keyword not in accepted]:
        raise _build_option_error(unexpected[0], name)
    return arguments


def load_estimator(path: Path) -> Model:
    model = ol.load(path)
    if not hasattr(model, "columns_used_"):
        raise InputError(
            f"{path.name!r} holds a {type(model).__name__} model, which has no covariates; use it from Python."
        )
    return model


def get_numeric_columns(model: Model) -> list[str]:
    """Return the columns that `model` read as numbers, so that Stata or SPSS value labels must be ignored."""
    return list(set(model.columns_used_) - set(model.label_columns_))


def _build_option_error(keyword: str, model_name: str) -> InputError:
    flag = options.format_flag(_OPTION_NAMES.get(keyword, keyword))
    return InputError(f"{flag} does not go with --model {model_name}; leave it out.")


def _parse_blocks(texts: Texts) -> dict[str, list[str]] | None:
    """Return the column names and patterns of each block. Those of a repeated name are joined."""
    blocks: dict[str, list[str]] = {}
    for text in texts or ():
        ((name, patterns),) = options.parse_assignments([text], "--block", "NAME=PATTERN[,PATTERN]").items()
        blocks.setdefault(name, []).extend(filter(None, map(str.strip, patterns.split(","))))
    return blocks or None


def _parse_time_knots(text: Text) -> list[float] | float | str | None:
    return options.parse_times(text, "--time-knots") if text and "," in text else _parse_number_or_keyword(text, int)


def _parse_number_or_keyword(text: Text, number_type: type[int | float]) -> float | str | None:
    try:
        return None if text is None else number_type(text)
    except ValueError:
        return str(text).lower()


def _read_covariance(path: Path, file: FileOptions) -> pd.DataFrame:
    """Read a square table whose header names the covariates. An extra first column of names is ignored."""
    table = ol.read_table(path, missing_values="none", decimal=file.decimal, encoding=file.encoding)
    if table.shape[1] == len(table) + 1:
        table = table.iloc[:, 1:]
    if table.shape[1] != len(table):
        raise InputError(f"{path.name!r} must be square, but has {len(table):,} rows and {table.shape[1]:,} columns.")
    return table.set_axis(table.columns)
