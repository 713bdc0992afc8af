"""The details that distinguish records with one code: modifiers, unit, text result and diagnosis status.

A reader packs them into the `code` column, so that the engine groups by one string. They are unpacked and interpreted
here, once per distinct value.
"""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from outlast.ehr import diagnoses

MAX_RESULT_LENGTH = 60  # longer text is a clinical note, not a category
UNIT_COLUMNS = ("unit", "units", "unit_source_value", "valueuom")
_SEPARATOR = "\x1f"
_NUMBER = r"[-+]?\d{1,30}(?:\.\d+|,\d{1,2})?"
_PAIR = re.compile(rf"({_NUMBER})\s*/\s*({_NUMBER})")
_COMPARISON = re.compile(r"([<>]=?)\s*(.+)")


def pack_code(code: str, modifier: str = "NULL", unit: str = "NULL", result: str = "NULL", status: str = "NULL") -> str:
    """Return SQL that joins a code with its details. Each argument is an SQL expression.

    `modifier` is always part of the covariate's name, and `unit` only if the code occurs in several units. `result` is
    text such as POS, >60 or 180/110, which replaces the numeric value. `status` is one of those in `diagnoses`.
    """
    details = (modifier, unit, result, status)
    has_details = " OR ".join(f"({detail}) IS NOT NULL" for detail in details if detail != "NULL")
    return f"CASE WHEN {has_details} THEN {pack_fields(code, *details)} ELSE {code} END" if has_details else code


def pack_fields(first: str, *others: str) -> str:
    """Return SQL that joins text expressions. The result is null only if `first` is."""
    fields = ("''" if other == "NULL" else f"coalesce({other}, '')" for other in others)
    return f" || chr({ord(_SEPARATOR)}) || ".join([first, *fields])


def select_result(text: str, value: str) -> str:
    """Return SQL for `text` where it is a result that the numeric `value` lacks, or a comparison with a limit."""
    is_comparison = f"left({text}, 1) IN ('<', '>', '\N{LESS-THAN OR EQUAL TO}', '\N{GREATER-THAN OR EQUAL TO}')"
    return f"CASE WHEN length({text}) <= {MAX_RESULT_LENGTH} AND ({value} IS NULL OR {is_comparison}) THEN {text} END"


def unpack_codes(counts: pd.DataFrame) -> pd.DataFrame:
    """Split the columns `packed_code` and `packed_source` into their fields."""
    codes = _split_fields(counts["packed_code"], ["code", "modifier", "unit", "result", "status"])
    sources = _split_fields(counts["packed_source"], ["source", "source_value"])
    table = pd.concat([codes, sources, counts], axis=1)
    table["status"] = table["status"].where(table["status"] != "", diagnoses.parse_statuses(table["source_value"]))
    return table


def _split_fields(packed: pd.Series, names: list[str]) -> pd.DataFrame:
    if not packed.str.contains(_SEPARATOR, regex=False).any():
        return pd.DataFrame(dict.fromkeys(names, "") | {names[0]: packed}, index=packed.index).astype(str)
    fields = packed.str.split(_SEPARATOR, n=len(names) - 1, expand=True).reindex(columns=range(len(names)))
    return fields.astype(object).fillna("").astype(str).set_axis(names, axis=1)


def assign_covariate_names(codes: pd.DataFrame, model_codes: Collection[str] = ()) -> pd.DataFrame:
    """Return `codes` with a row per covariate that each packed code gives: two for 180/110, and otherwise one.

    The added columns are `name`; `has_text`, true where `parsed_value` replaces the record's own value; and `is_extra`,
    true for the second covariate of a pair. A unit that is in one of `model_codes` stays in the name.
    """
    name = _append_detail(codes["code"], codes["modifier"])
    with_unit = _append_detail(name, codes["unit"])
    unit_count = codes["unit"].where(codes["unit"] != "").groupby(name).transform("nunique")
    name = _append_detail(with_unit.where((unit_count > 1) | with_unit.isin(model_codes), name), codes["status"])
    table = codes.assign(name=name, has_text=codes["result"] != "", parsed_value=np.nan, is_extra=False)
    if not table["has_text"].any():
        return table
    parsed = [
        (row, f"{prefix}{suffix}", value, position > 0)
        for row, prefix, result in table.loc[table["has_text"], ["name", "result"]].itertuples()
        for position, (suffix, value) in enumerate(_parse_result(result))
    ]
    results = pd.DataFrame(parsed, columns=["row", "name", "parsed_value", "is_extra"]).set_index("row")
    return pd.concat([table[~table["has_text"]], table.drop(columns=results.columns).join(results, how="inner")])


def _append_detail(names: pd.Series, details: pd.Series) -> pd.Series:
    return names.where(details == "", names + "//" + details)


def _parse_result(result: str) -> list[tuple[str, float]]:
    """Return the name suffix and the value, or NaN, of each covariate in a text result."""
    text = " ".join(result.upper().split())
    text = text.replace("\N{LESS-THAN OR EQUAL TO}", "<=").replace("\N{GREATER-THAN OR EQUAL TO}", ">=")
    if re.fullmatch(_NUMBER, text):
        return [("", _parse_number(text))]
    if pair := _PAIR.fullmatch(text):
        return [("//first", _parse_number(pair[1])), ("//second", _parse_number(pair[2]))]
    if comparison := _COMPARISON.fullmatch(text):
        operator, limit = comparison.groups()
        if re.fullmatch(rf"{_NUMBER}(?:E[-+]?\d+)?", limit):  # 60, 60.0 and 6.0E1 are one limit
            limit = f"{_parse_number(limit):.10g}"
        return [(f"//{operator}{limit}", np.nan)]
    return [(f"//={text}", np.nan)]


def _parse_number(text: str) -> float:
    return float(text.replace(",", "."))
