"""Formatted tables as Word, LaTeX or Markdown. No cell, caption or note can become markup."""

import io
import re
import textwrap
from collections.abc import Sequence

import pandas as pd
lazy from docx import Document
lazy from docx.enum.section import WD_ORIENT
lazy from docx.enum.text import WD_ALIGN_PARAGRAPH
lazy from docx.oxml import parse_xml
lazy from docx.oxml.ns import nsdecls
lazy from docx.shared import Mm, Pt, RGBColor
lazy from docx.table import Table
lazy from tabulate import LATEX_ESCAPE_RULES, tabulate

from outlast.errors import InputError
from outlast.io.tables.journal import INDENT, JournalTable, remove_controls

MAX_WORD_ROWS = 10_000
MAX_WORD_COLUMNS = 63  # Word's limit
_MAX_PORTRAIT_CHARACTERS = 100
_MAX_FLOAT_ROWS = 35  # a longer LaTeX table can break across pages
_MAX_LATEX_HEADER = 14  # characters on one line
_LATEX_SYMBOLS = frozendict({
    INDENT: r"\quad{}", "|": r"\textbar{}", '"': "''", "[": "{[}", "]": "{]}", "*": "{*}",
    "\N{LESS-THAN OR EQUAL TO}": r"\ensuremath{\leq}", "\N{GREATER-THAN OR EQUAL TO}": r"\ensuremath{\geq}",
    "\N{INFINITY}": r"\ensuremath{\infty}", "\N{MINUS SIGN}": r"\ensuremath{-}",
})  # fmt: skip
_MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_HTML_MARKUP = re.compile(r"<(?![\d\s=])|&(?=#?\w+;)")


def render_markdown(tables: Sequence[JournalTable]) -> bytes:
    blocks = []
    for table in tables:
        header, *rows = ([*map(_escape_markdown, row)] for row in (table.header, *table.rows))
        alignments = ["left" if j < table.text_width else "right" for j in range(len(header))] if rows else None
        if table.caption:
            blocks.append(f"**{_escape_markdown(table.caption.strip())}**")
        blocks.append(tabulate(rows, header, "pipe", disable_numparse=True, colalign=alignments))
        blocks += (re.sub(r"^[#>+-]", r"\\\g<0>", _escape_markdown(note.strip())) for note in table.notes)
    return ("\n\n".join(blocks) + "\n").encode(errors="replace")


def render_latex(tables: Sequence[JournalTable]) -> bytes:
    blocks = ["% Needs \\usepackage{booktabs,longtable}\n"]
    for table in tables:
        is_long = len(table.rows) > _MAX_FLOAT_ROWS
        header = list(map(_format_latex_header, table.header))
        styler = pd.DataFrame([[*map(_escape_latex, row)] for row in table.rows], columns=header).style
        text = styler.hide().to_latex(
            column_format=("l" * table.text_width).ljust(len(header), "r"),
            hrules=True,
            caption=_escape_latex(table.caption) or None,
            environment="longtable" if is_long else "table",
            position_float=None if is_long else "centering",
        )  # fmt: skip
        notes = " ".join(map(_escape_latex, table.notes))
        notes = notes and f"\\par\\smallskip\\noindent\\parbox{{\\linewidth}}{{\\footnotesize {notes}}}\n"
        blocks.append(text + notes if is_long else text.removesuffix("\\end{table}\n") + notes + "\\end{table}\n")
    return "\n".join(blocks).encode(errors="replace")


def render_word(tables: Sequence[JournalTable]) -> bytes:
    document = Document()
    document.core_properties.author = document.core_properties.comments = ""
    normal = document.styles["Normal"]
    normal.font.name = "Times New Roman"
    normal.font.size = Pt(10)
    normal.paragraph_format.space_before = normal.paragraph_format.space_after = Pt(1.5)
    normal.paragraph_format.line_spacing = 1
    caption_style = document.styles["Caption"]
    caption_style.font.color.rgb = RGBColor(0, 0, 0)
    caption_style.font.size = Pt(10)
    caption_style.paragraph_format.keep_with_next = True
    section = document.sections[0]
    section.left_margin = section.right_margin = Mm(20)
    if any(sum(_measure_columns(table)) > _MAX_PORTRAIT_CHARACTERS for table in tables):
        section.orientation = WD_ORIENT.LANDSCAPE
        section.page_width, section.page_height = section.page_height, section.page_width
    for table in tables:
        if len(table.rows) > MAX_WORD_ROWS or len(table.header) > MAX_WORD_COLUMNS:
            raise InputError(
                f"A Word table is limited to {MAX_WORD_ROWS:,} rows and {MAX_WORD_COLUMNS} columns, and this one has "
                f"{len(table.rows):,} and {len(table.header):,}; write .xlsx or .csv."
            )
        if table.caption:
            document.add_paragraph(remove_controls(table.caption), "Caption")
        _fill_word_table(document.add_table(0, len(table.header)), table)
        for note in table.notes:
            document.add_paragraph().add_run(remove_controls(note)).font.size = Pt(8)
        document.add_paragraph()
    stream = io.BytesIO()
    document.save(stream)
    return stream.getvalue()


def _fill_word_table(target: Table, table: JournalTable) -> None:
    """Add the rows, with rules above and below the header and below the table. The header repeats on each page."""
    widths = _measure_columns(table)
    total_width = sum(column.width for column in target.columns)
    for column, width in zip(target.columns, widths, strict=True):
        column.width = total_width * width // sum(widths)
    for index, texts in enumerate((table.header, *table.rows)):
        row = target.add_row()
        edges = ("top", "bottom") if index == 0 else ("bottom",) if index == len(table.rows) else ()
        rules = "".join(f'<w:{edge} w:val="single" w:sz="6"/>' for edge in edges)
        if index == 0:
            row._tr.get_or_add_trPr().append(parse_xml(f"<w:tblHeader {nsdecls('w')}/>"))
        for j, (cell, text) in enumerate(zip(row.cells, texts, strict=True)):
            paragraph = cell.paragraphs[0]
            paragraph.add_run(remove_controls(text)).bold = index == 0 or None
            if j >= table.text_width:
                paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT
            if rules:  # python-docx has no interface for borders
                cell._tc.get_or_add_tcPr().append(parse_xml(f"<w:tcBorders {nsdecls('w')}>{rules}</w:tcBorders>"))


def _measure_columns(table: JournalTable) -> list[int]:
    """Return each column's width in characters, with its padding. A header can wrap between words."""
    columns = zip(table.header, *table.rows, strict=True)
    return [min(max(map(len, ["", *header.split(), *cells])), 40) + 3 for header, *cells in columns]


def _escape_markdown(text: str) -> str:
    text = _HTML_MARKUP.sub(lambda match: "&lt;" if match[0] == "<" else "&amp;", remove_controls(text))
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", text).replace(INDENT, "&emsp;")


def _escape_latex(text: str) -> str:
    escaped = remove_controls(text).translate(str.maketrans(LATEX_ESCAPE_RULES | dict(_LATEX_SYMBOLS)))
    return re.sub(r"(?<![^\s(])-(?=\d)", r"\\ensuremath{-}", escaped)


def _format_latex_header(text: str) -> str:
    """Break a long header into lines, so that the table fits the page."""
    text = text.replace("% CI", "%\N{NO-BREAK SPACE}CI")
    lines = textwrap.wrap(text, _MAX_LATEX_HEADER, break_long_words=False, break_on_hyphens=False)
    escaped = "\\\\".join(map(_escape_latex, lines))
    return f"\\shortstack[r]{{{escaped}}}" if len(lines) > 1 else escaped
