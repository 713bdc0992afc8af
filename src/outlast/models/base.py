"""The base class of every estimator: scikit-learn's conventions, saving, and display in a notebook."""

import copy
import html
import inspect
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError
from sklearn.utils import InputTags, Tags
from sklearn.utils.validation import check_is_fitted

from outlast.data.cohort import CohortSpecification
from outlast.data.privacy.small_groups import MIN_SUBJECTS, warn_of_omissions
from outlast.errors import InputError, format_list
from outlast.io import model_files
from outlast.io.files import PathLike
from outlast.models.loading import JOBS_OPTION, save_estimator

if TYPE_CHECKING:  # scikit-learn has no annotations, and a base class of type Any would hide misspelt attributes

    class BaseEstimator:
        def get_params(self, deep: bool = True) -> dict[str, Any]: ...
        def set_params(self, **params: object) -> Self: ...
        def set_fit_request(self, **requests: bool | str | None) -> Self: ...
        def set_score_request(self, **requests: bool | str | None) -> Self: ...
        def __sklearn_tags__(self) -> Tags: ...

else:
    from sklearn.base import BaseEstimator

ROUTED_ARGUMENTS = frozenset({"strata", "sample_weight", "cluster", "offset", "groups"})


class Estimator[Model](BaseEstimator):
    """Every constructor argument is an option, stored under its own name.

    Everything that `fit` learns is in `model_`, a record of type `model_type` that a model file can hold.

    Attributes:
        takes_table_and_outcome: Whether `fit` takes covariates and an outcome, as scikit-learn's `fit(X, y)` does.
    """

    model_type: ClassVar[type]
    takes_table_and_outcome: ClassVar[bool] = True
    _unsaved_options: ClassVar[tuple[str, ...]] = ()
    _specification: CohortSpecification | None = None
    _fitted_model: Model
    _fitted_options: dict[str, Any]

    def __init_subclass__(cls) -> None:
        """With scikit-learn's metadata routing, `fit` and `score` request every design variable that they take."""
        for method in ("fit", "score"):
            if inspect.isfunction(function := vars(cls).get(method)):
                routed = ROUTED_ARGUMENTS.intersection(
                    inspect.unwrap(function).__code__.co_varnames[: inspect.unwrap(function).__code__.co_argcount]
                )
                setattr(cls, f"__metadata_request__{method}", dict.fromkeys(routed, True))
        super().__init_subclass__()

    @property
    def model_(self) -> Model:
        """The fitted model. Setting it records the options, so a later change to them affects only the next fit."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} has not been fitted; call fit first.")
        return self._fitted_model

    @model_.setter
    def model_(self, model: Model) -> None:
        self._fitted_model = model
        self._fitted_options = {
            name: copy.deepcopy(value) if isinstance(value, list | dict | set) else value
            for name, value in self._get_options().items()
            if name != JOBS_OPTION
        }

    def set_params(self, **options: object) -> Self:
        """Change options, as in scikit-learn."""
        names = self._get_options()
        if unknown := options.keys() - names:
            raise InputError(f"{type(self).__name__} has no option {min(unknown)!r}; it has {format_list(names, 30)}.")
        return super().set_params(**options)

    def save(self, path: PathLike, *, keep_private: bool = False) -> None:
        """Write the model to one file, atomically. The file holds no code.

        By default it holds no patient rows, no covariate summary of a level with fewer than five subjects, and no
        label or time of such a stratum. A `PrivacyWarning` says what was left out.

        Parameters
        ----------
        path : str or os.PathLike
            The file to write.
        keep_private : bool, default=False
            Keep everything. Patients can then be identified from the file, so it must not be shared.
        """
        model = self.model_
        if not keep_private and self._count_subjects() < MIN_SUBJECTS:
            raise InputError(
                f"The model was fitted on fewer than {MIN_SUBJECTS} subjects, so its file would identify them. To save "
                "it for private use, pass keep_private=True (--keep-private)."
            )
        options = self._fitted_options | dict.fromkeys(self._unsaved_options)
        options = {name: _convert_to_json(name, value) for name, value in options.items()}
        save_estimator(path, type(self), options, model if keep_private else self._redact_model(), self._specification)
        if not keep_private and (omissions := self._describe_omissions()):
            warn_of_omissions(omissions, stacklevel=2)

    @classmethod
    def from_model_file(cls, model_file: model_files.ModelFile) -> Self:
        estimator = cls(**model_file.content["options"])
        estimator.model_ = model_files.decode_value(cls.model_type, model_file.content["fitted"])
        estimator._specification = model_files.decode_value(CohortSpecification | None, model_file.content["recipe"])
        estimator._validate_model()
        return estimator

    def __dir__(self) -> Iterable[str]:
        """scikit-learn's version evaluates every property, and some raise InputError for a penalised fit."""
        return object.__dir__(self)

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted_model" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags, takes_table = super().__sklearn_tags__(), self.takes_table_and_outcome
        tags.target_tags.required = takes_table
        tags.input_tags = InputTags(**dict.fromkeys(("allow_nan", "string", "categorical", "sparse"), takes_table))
        return tags

    def _set_options(self, arguments: dict[str, object]) -> None:
        """Store a constructor's `locals()`."""
        vars(self).update({name: value for name, value in arguments.items() if name != "self"})

    def _get_options(self) -> dict[str, Any]:
        """Return `get_params()`, without inspecting the signature again."""
        cls = type(self)
        if "_option_names" not in vars(cls):
            cls._option_names = tuple(self.get_params(deep=False))
        return {name: getattr(self, name) for name in cls._option_names}

    _option_names: ClassVar[tuple[str, ...]]

    def _get_fitted_option(self, name: str) -> Any:
        """Return the value that an option had at the last fit or, before any, its present value."""
        return self._fitted_options[name] if self.__sklearn_is_fitted__() else getattr(self, name)

    def _redact_model(self) -> Model:
        """Return the model without anything from which a patient's row could be recovered."""
        return self.model_

    def _count_subjects(self) -> float:
        """Return the number of subjects fitted, or at least `MIN_SUBJECTS` if there were that many or it is unknown."""
        return getattr(self.model_, "subject_count", np.inf)

    def _describe_omissions(self) -> list[str]:
        """Return what `_redact_model` leaves out that a loaded model would miss."""
        return []

    def _validate_model(self) -> None:
        """Use every part of a loaded model once, so that inconsistent parts fail at loading."""
        raise NotImplementedError

    def _build_preview(self) -> pd.DataFrame:
        """Return a few rows of the result."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        heading = f"<p><code>{html.escape(repr(self))}</code></p>"
        if not self.__sklearn_is_fitted__():
            return heading
        table = self._build_preview()
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in table.attrs.get("notes", ()))
        return heading + table.to_html(float_format="{:.3g}".format, na_rep="") + notes

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}


def with_fitted_options[T](estimator: T) -> T:
    """Return a shallow copy of an estimator or pipeline, whose options are those of its last fit."""
    if not (isinstance(estimator, Estimator) or is_pipeline(estimator)):
        return estimator
    restored = object.__new__(type(estimator))
    attributes = vars(restored)
    attributes.update(vars(estimator))
    if is_pipeline(estimator):
        attributes["steps"] = [(name, with_fitted_options(step)) for name, step in attributes["steps"]]
    attributes.update(attributes.get("_fitted_options", {}))
    return restored


def is_pipeline(estimator: object) -> bool:
    return hasattr(estimator, "named_steps")


def is_fitted(estimator: object) -> bool:
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


def _convert_to_json(name: str, value: object) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(name, item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None
    if np.iterable(value):
        return [_convert_to_json(name, item) for item in value]
    raise InputError(f"The option {name}={value!r} cannot be saved; use numbers, text and lists.")
