"""Conversion of Polars and Arrow tables to pandas, preserving categorical columns."""

import base64
import json
from collections.abc import Collection, Mapping

import pandas as pd
lazy import narwhals
lazy import pyarrow as pa

from outlast.io.input_types import TableLike
from outlast.io.parsing.columns import sort_unordered_categories


def convert_to_pandas(table: TableLike) -> pd.DataFrame | None:
    """Return None if `table` is not a data frame of any library."""
    if isinstance(table, pd.DataFrame):
        return table
    if not narwhals.dependencies.is_into_dataframe(table):
        return None
    frame = narwhals.from_native(table, eager_only=True)
    categorical_names = find_categorical_fields(getattr(getattr(table, "schema", None), "metadata", None))
    if not categorical_names and all(dtype == narwhals.Float64 for dtype in frame.schema.values()):  # avoids a copy
        return pd.DataFrame(frame.to_numpy(), columns=pd.Index(frame.columns, dtype=object), copy=False)
    converted = frame.to_pandas()
    for name, dtype in frame.schema.items():
        if dtype == narwhals.Categorical and name in converted and name not in categorical_names:
            converted[name] = sort_unordered_categories(converted[name])
    return restore_categoricals(converted, categorical_names)


def move_index_to_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Make the index the first columns if it has a name or holds text, and otherwise drop it."""
    if any(table.index.names) or table.index.inferred_type in ("string", "mixed"):
        return table.reset_index(names=[name or "" for name in table.index.names], allow_duplicates=True)
    return table.reset_index(drop=True)


def find_categorical_fields(metadata: Mapping[bytes, bytes] | None) -> set[str]:
    """Return the fields that were categorical when a table was written. Arrow restores only those of strings."""
    if not metadata:
        return set()
    if b"ARROW:schema" in metadata:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
        return {field.name for field in schema if pa.types.is_dictionary(field.type)}
    fields = json.loads(metadata.get(b"pandas", b"{}")).get("columns", ())
    return {field["name"] for field in fields if field["pandas_type"] == "categorical"}


def has_category_order(metadata: Mapping[bytes, bytes] | None) -> bool:
    """pandas and R keep the user's order even of unordered categories. Other writers use that of first appearance."""
    return bool({b"pandas", b"r"} & set(metadata or ()))


def restore_categoricals(table: pd.DataFrame, names: Collection[str], keep_order: bool = True) -> pd.DataFrame:
    restored = {name: table[name].astype("category") for name in names if name in table}
    if not keep_order:
        restored = {name: sort_unordered_categories(column) for name, column in restored.items()}
    return table.assign(**restored) if restored else table
