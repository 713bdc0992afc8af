"""The building blocks of a page: sections of paragraphs, tables and images."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from outlast.models.regression.estimator import Regression
from outlast.report.tables import TextTable
lazy from outlast.models.deep.estimator import DeepEstimator

type FittedModel = Regression | DeepEstimator
type Block = str | TextTable | list[Image]
"""A paragraph, a table, or a row of images. The template skips an empty one."""


class Image(NamedTuple):
    source: str
    caption: str
    is_wide: bool


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]


def render_image(draw: Callable[..., object], caption: str, height: float = 3.2, is_wide: bool = False) -> Image:
    """Call `draw(ax=...)` and return the figure as an SVG data URL. In an <img>, an SVG cannot run or load anything."""
    stream = io.BytesIO()
    with matplotlib.rc_context(matplotlib.rcParamsDefault), warnings.catch_warnings():
        # Text is not converted to paths, so the browser supplies any missing glyph. Its fonts are no wider than these.
        matplotlib.rc("svg", fonttype="none", hashsalt="outlast")
        matplotlib.rc("font", size=9.5, **{"sans-serif": ["DejaVu Sans", "Arial"]})
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(8.4 if is_wide else 4.1, height), dpi=72)
        FigureCanvasSVG(figure)
        draw(ax=figure.subplots())
        # With a layout engine, savefig would draw the whole figure twice.
        ConstrainedLayoutEngine().execute(figure)
        figure.savefig(stream, format="svg", dpi=200, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    return Image(f"data:image/svg+xml;base64,{base64.b64encode(stream.getvalue()).decode()}", caption, is_wide)
