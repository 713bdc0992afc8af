"""Cohort definitions as TOML files, whose keys are the arguments of `build_cohort` or `patient_months`."""

import inspect
import tomllib
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from outlast.data.cohort.settings import Options
from outlast.ehr.definitions import build_cohort, patient_months
from outlast.ehr.readers.index_table import is_table_path
from outlast.ehr.readers.locations import get_scheme
from outlast.errors import InputError, format_list
from outlast.io.files import PathLike

_INDEX_KEYS = ("index", "cohort_definition_id")


def read_definition(path: PathLike) -> Options:
    """Read a cohort's definition from a TOML file.

    Parameters
    ----------
    path : path-like
        Its keys are the arguments of `build_cohort` or, without an index, of `patient_months`. A criterion is its
        codes, or a table of the arguments of `Criterion`. The path of an index table is relative to this file.

    Returns
    -------
    dict
        Keyword arguments, as in `build_cohort(records, **read_definition("cohort.toml"))`.
    """
    path = Path(path)
    try:
        definition = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path.name!r} is not TOML in UTF-8: {error}.") from None
    known_keys = dict.fromkeys([*_list_keys(build_cohort), *_list_keys(patient_months)])
    for key in definition:
        if key not in known_keys:
            similar = get_close_matches(key.lower(), known_keys, 1)
            remedy = f"Did you mean {similar[0]!r}?" if similar else f"The keys are {format_list(known_keys, 30)}."
            raise InputError(f"{path.name!r} has the unknown key {key!r}. {remedy}")
    index = definition.get("index")
    if isinstance(index, str) and index.strip() and not get_scheme(index) and is_table_path(path.parent / index):
        definition["index"] = path.parent / index
    return definition


def select_builder(definition: Options) -> Callable[..., Any]:
    """Return `build_cohort` if `definition` has an index, or else `patient_months`. It must accept every key."""
    has_index = any(key in definition for key in _INDEX_KEYS)
    builder = build_cohort if has_index else patient_months
    if invalid_keys := [key for key in definition if key not in _list_keys(builder)]:
        raise InputError(
            f"{invalid_keys[0]!r} does not apply to a cohort {'with' if has_index else 'without'} an index; remove it."
        )
    return builder


def _list_keys(builder: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(builder).parameters if name not in ("records", "out")]
