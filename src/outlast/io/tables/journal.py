"""A result table as the text that a journal prints. The names of its columns determine their format.

An estimate is joined to its confidence limits, and the columns that then add nothing, such as `se`, are omitted. These
`attrs` are read: `level`, the confidence level; `labels`, headers by column name; and `notes`, the footnotes.
"""

import math
import re
import textwrap
from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from outlast.io.formatting import capitalize_first, format_p_value, get_metric_label
from outlast.io.journal_numbers import NOT_ESTIMABLE, format_estimate, format_interval_label, format_journal_p

INDENT = "\N{EM SPACE}"
LINE_WIDTH = 110
_MAX_ROUNDED_P_ROWS = 50  # in a longer table, "<0.001" would not tell a discovery from chance
_METRIC_DECIMALS = 3
_ESTIMATE_COLUMNS = ("estimate", "value", "coef", "survival", "incidence")
_HEADING_COLUMNS = ("smd", "p_interaction", "p_trend")  # one value for all the rows under a heading
_LABELS = frozendict(
    p="P", p_adjusted="Adjusted P", p_interaction="P for interaction", p_trend="P for trend", coef="Coefficient",
    se="SE", df="df", smd="SMD", rmst="Restricted mean", rmst_difference="Restricted mean difference",
    cross_validated="Cross-validated", aic="AIC",
)  # fmt: skip


class JournalTable(NamedTuple):
    """Formatted cells. The first `text_width` columns are labels, and are aligned left."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    text_width: int = 1

    def __str__(self) -> str:
        """Return the table as plain text, without control characters."""
        lines = [[*map(remove_controls, row)] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = (
            "  ".join((str.ljust if j < self.text_width else str.rjust)(cell, widths[j]) for j, cell in enumerate(line))
            for line in lines
        )
        notes = textwrap.wrap(remove_controls(" ".join(self.notes)), LINE_WIDTH, break_on_hyphens=False)
        return "\n".join(map(str.rstrip, [remove_controls(self.caption), *body, *notes])).replace(INDENT, " ")


def remove_controls(text: str) -> str:
    return "".join(character if character.isprintable() or character == INDENT else " " for character in text)


def format_journal_table(table: pd.DataFrame, caption: str = "") -> JournalTable:
    """Format `table`. The outer level of a two-level index becomes headings, under which the rows are indented."""
    cells = _format_columns(table)
    if table.index.nlevels == 2:
        header = [_get_label(table.index.names[0] or "", table.attrs), *(label for label, _ in cells)]
        rows = [[texts[row] for _, texts in cells] for row in range(len(table))]
        heading_labels = {_get_label(name, table.attrs) for name in _HEADING_COLUMNS}
        rows = _nest_rows(table.index, rows, [label in heading_labels for label, _ in cells])
        text_width = 1
    else:
        labels = table.index.to_frame(index=False) if any(table.index.names) else pd.DataFrame()
        cells[:0] = [(_get_label(name, table.attrs), _format_column(column)) for name, column in labels.items()]
        header = [label for label, _ in cells]
        rows = list(map(list, zip(*(texts for _, texts in cells), strict=True)))
        leading_texts = next((j for j, dtype in enumerate(table.dtypes) if dtype.kind != "O"), 0)
        text_width = max(leading_texts + labels.shape[1], 1)
    return JournalTable(caption, header, rows, list(map(str, table.attrs.get("notes", ()))), text_width)


def _format_columns(table: pd.DataFrame) -> list[tuple[str, list[str]]]:
    """Return the header and cells of each column that is printed."""
    interval_label = format_interval_label(table.attrs.get("level"))
    joined, omitted = _join_intervals(table)
    cells = []
    for name, column in table.items():
        label = _get_label(name, table.attrs)
        if name in joined:
            has_limits = any(text.endswith(")") for text in joined[name])
            cells.append((f"{label} ({interval_label})" if has_limits else label, joined[name]))
        elif (
            name in omitted
            or str(name).endswith("_uncorrected")
            or (name == "arm" and "reference" in table.attrs and column.nunique() == 1)
        ):
            continue
        elif f"{name}_se" in table:
            omitted.add(f"{name}_se")
            pairs = zip(_format_column(column), table[f"{name}_se"], strict=True)
            cells.append((f"{label} (SE)", [f"{text} ({se:.3f})" if se > 0 else text for text, se in pairs]))
        elif str(name).endswith("events") and (total := f"{str(name).removesuffix('events')}patients") in table:
            omitted.add(total)
            pairs = zip(column, table[total], strict=True)
            cells.append((f"{label}/patients", [f"{events:,.0f}/{count:,.0f}" for events, count in pairs]))
        else:
            cells.append((label, _format_column(column)))
    return [(label, texts) for label, texts in cells if any(texts) or not texts]


def _join_intervals(table: pd.DataFrame) -> tuple[dict[object, list[str]], set[object]]:
    """Return the cells of the estimates that have confidence limits, and the columns that those replace."""
    names = [str(name) for name, dtype in table.dtypes.items() if dtype.kind == "f"]
    joined: dict[object, list[str]] = {}
    omitted = set[object]()
    for name in names:
        if {f"{name}_lower", f"{name}_upper"} <= set(names):
            triples = table[[name, f"{name}_lower", f"{name}_upper"]].itertuples(index=False)
            joined[name] = [  # a reference's difference from itself is empty
                format_estimate(*triple, min_decimals=_METRIC_DECIMALS)
                if any(triple) and not math.isnan(triple[0])
                else ""
                for triple in triples
            ]
            omitted |= {f"{name}_lower", f"{name}_upper", f"{name}_se"}
    estimates = [name for name in names if name.endswith("_ratio")] + [
        name for name in _ESTIMATE_COLUMNS if name in names
    ]
    if not (estimates and {"ci_lower", "ci_upper"} <= set(names)):
        return joined, omitted
    joined |= {name: [""] * len(table) for name in estimates}
    for row, (lower, upper, *values) in enumerate(table[["ci_lower", "ci_upper", *estimates]].itertuples(index=False)):
        # The limits are those of the first estimate that the row has.
        index = next((index for index, value in enumerate(values) if not math.isnan(value)), 0)
        name = estimates[index]
        decimals = _METRIC_DECIMALS if name == "value" else None
        joined[name][row] = format_estimate(
            values[index], lower, upper, is_ratio=name.endswith("_ratio"), min_decimals=decimals
        )
    return joined, omitted | {"ci_lower", "ci_upper", "se"}


def _format_column(column: pd.Series) -> list[str]:
    name = str(column.name)
    if column.dtype.kind != "f":
        texts = ["" if pd.isna(value) is True else str(value) for value in column]
        return [_get_label(text, {}) for text in texts] if name in ("estimand", "metric") else texts
    values = column.to_numpy(float, na_value=math.nan)
    if name == "p" or name.startswith("p_") or name.endswith("_p"):
        is_long = len(values) > _MAX_ROUNDED_P_ROWS
        return [format_p_value(p) if is_long and p < 0.001 else format_journal_p(p) for p in values]
    finite = [abs(value) for value in values if math.isfinite(value)]
    if name == "time" or all(value.is_integer() for value in finite):
        specification = ".10g"
    else:
        specification = "z.2f" if name == "smd" or max(finite) >= 10 else "z.3f" if max(finite) >= 0.1 else ".3g"
    return ["" if math.isnan(v) else format(v, specification) if math.isfinite(v) else NOT_ESTIMABLE for v in values]


def _get_label(name: object, attrs: Mapping[object, object]) -> str:
    """Return the header of a column. Only a name in snake case is rewritten, since any other is the user's text."""
    labels = attrs.get("labels")
    if isinstance(labels, Mapping) and name in labels:
        return str(labels[name])
    text = str(name)
    is_snake_case = re.fullmatch(r"[a-z][a-z\d]*(_[a-z\d.+]+)*", text)
    return _LABELS.get(text) or (capitalize_first(get_metric_label(text)) if is_snake_case else text)


def _nest_rows(index: pd.Index, rows: list[list[str]], is_shared: list[bool]) -> list[list[str]]:
    """A row whose inner label is empty is its own heading. The columns `is_shared` move to the headings."""
    nested = []
    previous = None
    for (outer, inner), row in zip(index, rows, strict=True):
        pairs = list(zip(row, is_shared, strict=True))
        if inner == "":
            nested.append([str(outer), *row])
            continue
        if outer != previous:
            nested.append([str(outer), *(cell if shared else "" for cell, shared in pairs)])
        nested.append([f"{INDENT}{inner}", *("" if shared else cell for cell, shared in pairs)])
        previous = outer
    return nested
