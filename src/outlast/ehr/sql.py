"""Fragments of SQL that the readers and the transform share. No argument may contain text from a user."""

from collections.abc import Mapping, Sequence

MAX_UNION_LENGTH = 50  # a longer chain would exceed the parser's depth limit


def build_union(queries: Sequence[str]) -> str:
    if len(queries) > MAX_UNION_LENGTH:
        middle = len(queries) // 2
        return f"({build_union(queries[:middle])}) UNION ALL ({build_union(queries[middle:])})"
    return " UNION ALL ".join(queries)


def build_case(expression: str, results: Mapping[str, str] | Mapping[int, str]) -> str:
    """Return SQL that maps each key of `results` to its text, and any other value of `expression` to null."""
    return f"CASE {expression} {' '.join(f'WHEN {key!r} THEN {text!r}' for key, text in results.items())} END"


def select_subject_columns(source: str, types: Mapping[str, str], expressions: Mapping[str, str]) -> str:
    """Return a query for `subject_id` and every column in `types`. Those not in `expressions` are null."""
    columns = (f"CAST({expressions.get(name, 'NULL')} AS {sql_type}) AS {name}" for name, sql_type in types.items())
    return f"SELECT subject_id, {', '.join(columns)} FROM {source}"
