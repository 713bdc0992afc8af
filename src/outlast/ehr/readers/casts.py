"""SQL that converts a stored column to text, an id or a number."""

from outlast.ehr.readers.tables import Column

SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
GROUP_SEPARATORS = frozendict({".": f",{SPACES}", ",": f".{SPACES}"})  # of thousands, for each decimal mark


def cast_to_text(column: Column) -> str:
    cell = column.sql
    if column.dtype == "number":  # 41071.0 is the code 41071
        as_integer = f"WHEN {cell} = floor({cell}) AND abs({cell}) < 1e18 THEN CAST(CAST({cell} AS BIGINT) AS STRING)"
        return f"CASE {as_integer} WHEN abs({cell}) < 1e300 THEN CAST({cell} AS STRING) END"
    return cell if column.dtype == "text" else f"CAST({cell} AS STRING)"


def cast_to_text_id(column: Column) -> str:
    text = cast_to_text(column)
    return f"CASE WHEN {text} LIKE '%.0' THEN left({text}, length({text}) - 2) ELSE {text} END"


def cast_to_integer_id(column: Column) -> str:
    return f"TRY_CAST({column.sql if column.dtype == 'integer' else cast_to_text_id(column)} AS BIGINT)"


def cast_to_number(column: Column, decimal: str, allow_grouping: bool) -> str:
    """`allow_grouping` accepts thousands separators."""
    if column.dtype in ("integer", "number"):
        return f"CAST({column.sql} AS DOUBLE)"
    text = cast_to_text(column)
    if allow_grouping:
        separators = GROUP_SEPARATORS[decimal]
        pattern = f"^[-+]?[1-9][0-9]?[0-9]?([{separators}][0-9][0-9][0-9])+([{decimal}][0-9]+)?$"
        text = f"CASE WHEN regexp_like({text}, '{pattern}') THEN translate({text}, '{separators}', '') ELSE {text} END"
    return parse_number(f"replace({text}, ',', '.')" if decimal == "," else text)


def parse_number(text: str) -> str:
    """Unlike a plain cast, this rejects 1_0, which DuckDB accepts, and 1d, which Spark accepts."""
    return f"CASE WHEN right({text}, 1) <= '9' AND instr({text}, '_') = 0 THEN TRY_CAST({text} AS DOUBLE) END"


def normalize_concept_id(text: str) -> str:
    """Return SQL for the digits of an integer written as 8507.0, 8507,0, 1e+05 or 4,329,847."""
    number = f"TRY_CAST(replace({text}, ',', '.') AS DOUBLE)"
    return (
        f"CASE WHEN instr({text}, '.') + instr({text}, ',') + instr({text}, '+') = 0 THEN {text} "
        f"WHEN {number} = floor({number}) AND abs({number}) < 1e15 THEN CAST(CAST({number} AS BIGINT) AS STRING) "
        f"ELSE translate({text}, ',.', '') END"
    )


def is_present(column: Column) -> str:
    if column.dtype == "number":
        return f"({column.sql} IS NOT NULL AND NOT isnan(CAST({column.sql} AS DOUBLE)))"
    return f"{column.sql} IS NOT NULL"
