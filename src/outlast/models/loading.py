"""Saving an estimator under its file tag, and loading it again."""

import inspect
from annotationlib import Format
from collections.abc import Mapping
from typing import Any

import numpy as np

from outlast.errors import ModelFileError
from outlast.io.files import PathLike
from outlast.io.model_files import ModelFile, build_damage_error, read_model_file, write_model_file
from outlast.io.model_files.records import check_keys, get_file_key
from outlast.models.registry import MODELS

JOBS_OPTION = "n_jobs"  # describes the machine and not the model, so it is neither saved nor fixed by a fit


def get_option_keys(estimator_type: type) -> dict[str, str]:
    """Return the file key of each constructor parameter: its name, unless its annotation has a `FileKey`."""
    parameters = inspect.signature(estimator_type, annotation_format=Format.FORWARDREF).parameters
    return {name: get_file_key(name, value.annotation) for name, value in parameters.items() if name != JOBS_OPTION}


def save_estimator(
    path: PathLike, estimator_type: type, options: Mapping[str, object], fitted: object, recipe: object
) -> None:
    """Write an estimator's `options`, its `fitted` record, and the specification of any cohort it was fitted on."""
    tags = {spec.name: tag for tag, spec in MODELS.items()}
    if estimator_type.__name__ not in tags:
        raise ModelFileError(
            f"{estimator_type.__name__} has no file tag, so `load` could not open its file; save one of outlast's own "
            "estimators, or pickle it."
        )
    saved_options = {key: options[name] for name, key in get_option_keys(estimator_type).items()}
    content = {"options": saved_options, "fitted": fitted, "recipe": recipe}
    write_model_file(path, tags[estimator_type.__name__], content)


def load(path: PathLike) -> Any:
    """Open a model written by `save`. No code from the file is run.

    Parameters
    ----------
    path : str or os.PathLike
        A model file of this or any earlier release.

    Returns
    -------
    estimator
        The fitted estimator, of the class that was saved.

    Raises
    ------
    ModelFileError
        If the file is damaged, or was saved by a newer release.
    """
    tag, content = read_model_file(path)
    if tag not in MODELS:
        raise ModelFileError(
            f"{str(path)!r} holds a model of kind {tag[:40]!r}, which is unknown here; it is damaged or was saved by a "
            "newer release of outlast."
        )
    estimator_type = MODELS[tag].import_class()
    option_keys = get_option_keys(estimator_type)
    try:
        check_keys(content, ("options", "fitted", "recipe"), "model")
        check_keys(content["options"], option_keys.values(), "options")
        options = {name: content["options"][key] for name, key in option_keys.items()}
        with np.errstate(all="ignore"):
            return estimator_type.from_model_file(ModelFile(tag, content | {"options": options}))
    except ImportError, MemoryError, OSError:
        raise
    except Exception as error:  # inconsistent arrays can raise any exception type in NumPy, SciPy or JAX
        raise build_damage_error(path, error) from error
