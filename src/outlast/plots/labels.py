"""Labels of points that do not overlap."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Text

from outlast.numerics.arrays import Mask, Matrix, Vector
from outlast.plots import style

# Distances are in typographic points.
_DISTANCES = np.array([5, 11, 19, 29, 41, 56, 75, 100])
_ANGLES = np.radians([0, 180, 90, 45, 135, 20, 160, 70, 110, -20, -160, -45, -135, -90])
_PADDING = 1.5
_MARKER_CLEARANCE = 4.0
_COLLISION_COST = 40  # as a distance, of each marker or line that a label covers
_LINE_SAMPLES = np.linspace(0, 1, 16)[:, None, None]
_MAX_OBSTACLES = 3000  # the highest markers; labels are rarely near the others


class PointLabels(Artist):
    """Positions its annotations at each draw, since only then is the size of the axes known.

    Earlier labels take precedence. One that fits nowhere is hidden.
    """

    zorder = 0  # so that it is drawn before the annotations

    def __init__(self, ax: Axes, texts: Sequence[str], anchors: Matrix, markers: Matrix, line_y: float) -> None:
        """Label `anchors`, avoiding `markers` and a horizontal line at `line_y`. All are in data coordinates."""
        super().__init__()
        line = {"arrowstyle": "-", "color": style.GREY, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2.5}
        self._ax, self._anchors, self._line_y = ax, anchors, line_y
        self._markers = markers[np.argsort(-markers[:, 1])[:_MAX_OBSTACLES]]
        self._annotations = [
            ax.annotate(
                text, (x, y), (0, 0), textcoords="offset points", ha="center", va="center", fontsize="small",
                arrowprops=line, in_layout=False,
            )
            for text, (x, y) in zip(texts, anchors, strict=True)
        ]  # fmt: skip
        self.set_in_layout(False)

    def draw(self, renderer: RendererBase) -> None:
        scale = float(np.asarray(renderer.points_to_pixels(1.0)))
        anchors, obstacles = (self._ax.transData.transform(points) / scale for points in (self._anchors, self._markers))
        lower, upper = self._ax.bbox.get_points() / scale
        line_y = self._ax.transData.transform((0, self._line_y))[1] / scale
        directions = np.tile(np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]), (len(_DISTANCES), 1))
        distances = _DISTANCES.repeat(len(_ANGLES))
        placed: list[tuple[Vector, Vector]] = []
        for annotation, anchor in zip(self._annotations, anchors, strict=True):
            annotation.set_visible(True)
            half_size = np.array(Text.get_window_extent(annotation, renderer).size) / scale / 2 + _PADDING
            ends = anchor + distances[:, None] * directions
            centres = ends + half_size * np.clip(2 * directions, -1, 1)
            lines = anchor + _LINE_SAMPLES * (centres - anchor)
            is_allowed = ((centres - half_size >= lower) & (centres + half_size <= upper)).all(axis=1)
            collisions = _is_within(obstacles[:, None], centres, half_size + _MARKER_CLEARANCE).sum(axis=0)
            collisions += np.abs(centres[:, 1] - line_y) < half_size[1]
            for other_centre, other_half_size in placed:
                is_allowed &= ~_is_within(centres, other_centre, half_size + other_half_size)
                collisions += 2 * _is_within(lines, other_centre, other_half_size).any(axis=0)
            if not is_allowed.any():
                annotation.set_visible(False)
                continue
            best = np.where(is_allowed, distances + _COLLISION_COST * collisions, np.inf).argmin()
            annotation.xyann = tuple(centres[best] - anchor)
            placed.append((centres[best], half_size))
            obstacles = np.vstack([obstacles, lines[:, best]])


def _is_within(points: Matrix, centres: Matrix, half_size: Vector) -> Mask:
    return np.all(np.abs(points - centres) < half_size, axis=-1)
