"""Records of every supported type through a model file, and content that does not match its type."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
import pytest

from outlast.io.model_files import FileKey, decode_value, read_model_file, write_model_file
from outlast.io.model_files.records import SchemaError
from outlast.models.loading import get_option_keys
from outlast.numerics.arrays import Vector
from tests.io.model_schema import SchemaBuilder


class Ties(StrEnum):
    EFRON = "efron"
    BRESLOW = "breslow"


@dataclass(frozen=True)
class Scale:
    file_tag: ClassVar[str] = "scale"
    value: float


@dataclass(frozen=True)
class Shape:
    file_tag: ClassVar[str] = "shape"
    value: float


class Counts(NamedTuple):
    row_count: Annotated[int, FileKey("rows")]


type Parameter = Scale | Shape
type Pair[Item] = tuple[Item, Item]


@dataclass(frozen=True)
class Result:
    parameters: tuple[Parameter | None, ...] = (Shape(2.0), None, Scale(-math.inf))
    values: frozendict[str, float | int | str] = frozendict(count=3, share=0.5, limit=math.inf, label="inf")
    ties: Ties = Ties.BRESLOW
    method: Literal["ml", "reml"] = "reml"
    counts: Pair[Counts] = (Counts(1), Counts(2))
    center: Annotated[float | None, FileKey("centre")] = 1.5
    cache: list[int] = field(init=False, default_factory=list)


@pytest.fixture
def content(tmp_path):
    write_model_file(tmp_path / "model", "Test", {"result": Result()})
    return read_model_file(tmp_path / "model").content["result"]


def test_record_round_trips_with_its_types(content):
    assert repr(decode_value(Result, content)) == repr(Result())


def test_file_holds_keys_and_tags(content):
    assert content.keys() == {"parameters", "values", "ties", "method", "counts", "centre"}
    assert content["parameters"][0] == {"$tag": "shape", "value": 2.0}
    assert content["counts"] == [{"rows": 1}, {"rows": 2}]


def test_arrays_are_not_confused_with_text(tmp_path):
    arrays = {"a/b": np.eye(2), "a": np.array([True]), "~1": np.zeros((0, 3), np.float32)}
    write_model_file(tmp_path / "model", "Test", {"arrays": [arrays], "label": "/arrays/0/a"})
    content = read_model_file(tmp_path / "model").content
    assert content["label"] == "/arrays/0/a"
    [decoded] = decode_value(tuple[dict[str, Vector], ...], content["arrays"])
    for name, array in arrays.items():
        np.testing.assert_array_equal(decoded[name], array, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"center": 1.5}, "unknown key 'center'"),
        ({"counts": [{"rows": 1}, {}]}, "'counts' lacks the key 'rows'"),
        ({"counts": [{"rows": 1}]}, "'counts' has an invalid value"),
        ({"counts": [{"rows": 1}, {"rows": 1.5}]}, "'rows' has an invalid value of type float"),
        ({"centre": "1.5"}, "'centre' has an invalid value of type str"),
        ({"method": "other"}, "'method' has an invalid value"),
        ({"ties": "exact"}, "'ties' has an invalid value"),
        ({"parameters": [{"$tag": "rate", "value": 1}]}, "'parameters' has an invalid value"),
        ({"parameters": [{"value": 1}]}, "'parameters' has an invalid value"),
    ],
)
def test_mismatched_content_is_rejected(content, change, message):
    with pytest.raises(SchemaError, match=message):
        decode_value(Result, content | change)


def test_default_does_not_replace_a_missing_key(content):
    del content["centre"]
    with pytest.raises(SchemaError, match="lacks the key 'centre'"):
        decode_value(Result, content)


def test_renamed_option_keeps_its_key():
    class Estimator:
        def __init__(self, ties: str = "efron", *, center: Annotated[bool, FileKey("centre")] = True): ...

    assert get_option_keys(Estimator) == {"ties": "ties", "center": "centre"}


def test_schema_depends_on_keys_but_not_on_class_or_attribute_names():
    def describe_record(record_type):
        builder = SchemaBuilder()
        builder.describe_type(record_type, "root")
        return builder.describe_records()

    assert describe_record(Counts) == describe_record(NamedTuple("Sizes", [("rows", int)]))
    assert describe_record(Counts) != describe_record(NamedTuple("Counts", [("row_count", int)]))
