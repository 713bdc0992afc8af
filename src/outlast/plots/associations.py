"""Plots of many tests at once: volcano, Manhattan and quantile-quantile plots."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from scipy.special import betaincinv

from outlast.errors import check_integer
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.plots import style
from outlast.plots.association_table import Associations, GenomeAxis, Source, build_genome_axis, read_associations
from outlast.plots.labels import PointLabels

_MIN_P = 1e-300
_MAX_VECTOR_POINTS = 1000  # more are drawn as an image, which keeps a PDF or SVG file small
_MAX_LABEL_LENGTH = 22
_PEAK_WIDTH = 0.01  # as a share of the genome's length; one peak gets one label
_MIN_TICK_SPACING = 0.009  # per character of a chromosome's label, as a share of the axis
_LOG_P = "\N{MINUS SIGN}log10(p)"
_DISCOVERY_COLOUR = style.COLOURS[1]
_BLOCK_COLOURS = tuple(colour for colour in style.COLOURS if colour != _DISCOVERY_COLOUR)
_CHROMOSOME_COLOURS = (style.COLOURS[0], "#9db8c9")


def volcano(
    source: Source, *, q: float = 0.05, most: int = 10, part: str | int | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each covariate's p-value against its effect per standard deviation.

    A credible set of several covariates is a diamond at the p-value of the whole set, joined to its members. An
    infinite effect is a triangle at the edge.

    Parameters
    ----------
    source
        A fitted regression that has p-values, or the table from `screen`.
    q
        The false discovery rate of the threshold and of the highlighted discoveries.
    most
        The maximum number of discoveries to label.
    part
        The linear predictor, such as a cause, of a model that has several.
    """
    associations = read_associations(source, part)
    effect = associations.table["effect"].to_numpy()
    limit = 1.15 * (np.abs(effect[np.isfinite(effect)]).max(initial=0.0) or 1.0)
    points = np.column_stack([np.clip(effect, -0.98 * limit, 0.98 * limit), _compute_heights(associations.table["p"])])
    ax = style.prepare_axes(ax, 5.6, 4.6)
    _draw_points(ax, points[np.isfinite(effect)], style.GREY, len(points))
    for marker, edge in (("<", -np.inf), (">", np.inf)):
        if (effect == edge).any():
            ax.plot(*points[effect == edge].T, marker, color=style.GREY, markersize=8)
    ax.axvline(0, color=style.GREY, linewidth=0.5, zorder=1)
    ax.set(xlim=(-limit, limit), xlabel=f"{associations.effect_label} per standard deviation")
    ax.locator_params(axis="x", nbins=6)
    _draw_discoveries(ax, associations, points, q, most, [])
    return ax


def manhattan(
    source: Source,
    *,
    positions: pd.DataFrame | None = None,
    q: float = 0.05,
    most: int = 10,
    part: str | int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each covariate's p-value along the genome or, without positions, in column order and coloured by block.

    A credible set of several covariates is a diamond at the p-value of the whole set, joined to its members.

    Parameters
    ----------
    source
        A fitted regression that has p-values, or the table from `screen`.
    positions
        A table with the columns `chromosome` and `position`, indexed by covariate name, such as the `variants` of
        `read_plink`. By default, those columns of `source`. Covariates without a position follow the last chromosome.
    q
        The false discovery rate of the threshold and of the highlighted discoveries.
    most
        The maximum number of discoveries to label. Along a genome, a peak gets one label.
    part
        The linear predictor, such as a cause, of a model that has several.
    """
    associations = read_associations(source, part)
    table = associations.table
    genome = build_genome_axis(table, positions)
    points = np.column_stack([table["column"] + 1 if genome is None else genome.x, _compute_heights(table["p"])])
    ax = style.prepare_axes(ax, 9.0, 3.8)
    low, high = points[:, 0].min(), points[:, 0].max()
    margin = 0.015 * (high - low) or 0.5
    ax.set_xlim(low - margin, high + margin)
    legend: list[tuple[Artist, str]] = []
    if genome is None:
        codes, blocks = pd.factorize(table["block"])
        for code, block in enumerate(blocks):
            colour = _BLOCK_COLOURS[code % len(_BLOCK_COLOURS)]
            _draw_points(ax, points[codes == code], colour, len(points))
            if len(blocks) > 1:
                legend.append((Line2D([], [], marker="o", linestyle="", markersize=4, color=colour), block))
        ax.xaxis.set(major_locator=MaxNLocator(8, integer=True), major_formatter=StrMethodFormatter("{x:,.0f}"))
        ax.set_xlabel("Covariate, in column order")
    else:
        for parity, colour in enumerate(_CHROMOSOME_COLOURS):
            _draw_points(ax, points[genome.codes % 2 == parity], colour, len(points))
        _set_chromosome_ticks(ax, genome)
    _draw_discoveries(ax, associations, points, q, most, legend, genome)
    return ax


def qq(source: Source, *, part: str | int | None = None, ax: Axes | None = None) -> Axes:
    """Plot the sorted p-values against those expected with no effects, and give their inflation factor.

    The band holds 95% of the values at each rank if the tests are independent; correlated tests stray further. The
    inflation factor is the median chi-square statistic over its expected value.

    Parameters
    ----------
    source
        A fitted regression that has p-values, or the table from `screen`.
    part
        The linear predictor, such as a cause, of a model that has several.
    """
    associations = read_associations(source, part)
    p = np.sort(associations.table["p"].to_numpy())
    count = len(p)
    points = np.column_stack([_compute_heights(np.arange(1, count + 1) / (count + 1)), _compute_heights(p)])
    ranks = np.unique(np.geomspace(1, count, 200).round())
    lower, upper = (_compute_heights(betaincinv(ranks, count + 1 - ranks, level)) for level in (0.975, 0.025))
    ax = style.prepare_axes(ax, 4.6, 4.6)
    band = ax.fill_between(_compute_heights(ranks / (count + 1)), lower, upper, color="#e0e0e0", linewidth=0)
    (diagonal,) = ax.plot([0, points[0, 0]], [0, points[0, 0]], color=style.GREY, linewidth=0.8)
    _draw_points(ax, points, style.COLOURS[0], count).set(markersize=3.5, alpha=1)
    ax.set(xlim=(0, 1.04 * points[0, 0]), xlabel=f"Expected {_LOG_P}")
    ax.set(ylim=(0, 1.05 * max(points[0, 1], upper[0])), ylabel=f"Observed {_LOG_P}")
    ax.locator_params(integer=True, steps=[1, 2, 5, 10])
    inflation = f"Inflation factor \N{GREEK SMALL LETTER LAMDA} = {associations.inflation_factor:.2f}"
    ax.text(0.04, 0.98, inflation, transform=ax.transAxes, va="top")
    style.add_legend(ax, [(band, diagonal)], ["No effects, with a 95% band"])
    return ax


def _compute_heights(p: Vector | pd.Series | float) -> Vector:
    return -np.log10(np.maximum(np.asarray(p, float), _MIN_P))


def _draw_points(ax: Axes, points: Matrix, colour: str, total_count: int) -> Line2D:
    is_dense = total_count > _MAX_VECTOR_POINTS
    (line,) = ax.plot(*points.T, "o", color=colour, markersize=2.5 if is_dense else 4, markeredgewidth=0, alpha=0.7)
    line.set_rasterized(is_dense)
    return line


def _draw_discoveries(
    ax: Axes,
    associations: Associations,
    points: Matrix,
    q: float,
    most: int,
    legend: list[tuple[Artist, str]],
    genome: GenomeAxis | None = None,
) -> None:
    """Draw the threshold, discoveries, credible sets, labels and legend over `points`, and set the y axis."""
    check_integer("most", most, 0, 1000)
    table = associations.table
    threshold = float(_compute_heights(associations.compute_threshold(q)))
    is_visible = ~np.isnan(points[:, 0])
    is_discovery = (table["p_adjusted"].to_numpy() <= q) & is_visible
    anchors, member_counts = points.copy(), np.ones(len(points), np.intp)  # of each discovery, at its leading row
    groups = [item for item in associations.credible_sets if len(item.rows) > 1 and item.p_adjusted <= q]
    for group in groups:
        is_discovery[group.rows] = False
        anchors[group.rows[0], 1], member_counts[group.rows[0]] = _compute_heights(group.p), len(group.rows)

    if is_discovery.any():
        markers = _draw_points(ax, points[is_discovery], _DISCOVERY_COLOUR, int(is_discovery.sum()))
        markers.set(markersize=4.5, alpha=1)
        legend.append((markers, "Discovery"))
    if groups:
        leading_rows = [group.rows[0] for group in groups]
        segments = np.array([(anchors[group.rows[0]], points[row]) for group in groups for row in group.rows])
        ax.add_collection(LineCollection(list(segments), colors=_DISCOVERY_COLOUR, linewidths=0.5, alpha=0.5))
        ax.plot(*segments[:, 1].T, "o", color=_DISCOVERY_COLOUR, mfc="white", markersize=3.5, markeredgewidth=0.8)
        (diamonds,) = ax.plot(*anchors[leading_rows].T, "D", color=_DISCOVERY_COLOUR, mec="k", mew=0.7, markersize=5)
        legend.append((diamonds, "Credible set"))
        is_discovery[leading_rows] = True
    legend.append((ax.axhline(threshold, color="black", linestyle="--", linewidth=0.8), f"FDR {100 * q:g}%"))
    heights = np.maximum(anchors[:, 1], points[:, 1])
    ax.set(ylim=(0, 1.12 * heights[is_visible].max(initial=threshold)), ylabel=_LOG_P)
    ax.locator_params(axis="y", integer=True, steps=[1, 2, 5, 10])
    style.add_legend(ax, [handle for handle, _ in legend], [label for _, label in legend], columns=6)

    rows = np.flatnonzero(is_discovery)
    rows = rows[np.argsort(-anchors[rows, 1], kind="stable")]
    rows = rows[:most] if genome is None else _select_peaks(rows, genome, most)
    texts = [
        style.escape_label(table.index[row], _MAX_LABEL_LENGTH) + (f" +{count - 1}" if count > 1 else "")
        for row, count in zip(rows, member_counts[rows], strict=True)
    ]
    obstacles = np.vstack([points[is_visible], anchors[member_counts > 1]])
    ax.add_artist(PointLabels(ax, texts, anchors[rows], obstacles, threshold))


def _select_peaks(rows: Index, genome: GenomeAxis, max_count: int) -> Index:
    """Return the first `max_count` of `rows` that are not beside an earlier one on their chromosome."""
    peaks: list[int] = []
    width = _PEAK_WIDTH * np.ptp(genome.x)
    while len(rows) and len(peaks) < max_count:
        peak, rows = rows[0], rows[1:]
        peaks.append(peak)
        is_near = (genome.codes[rows] == genome.codes[peak]) & (np.abs(genome.x[rows] - genome.x[peak]) < width)
        rows = rows[~(is_near & genome.is_mapped[rows])]
    return np.array(peaks, np.intp)


def _set_chromosome_ticks(ax: Axes, genome: GenomeAxis) -> None:
    """Label the chromosomes, except any that is too near the last one labelled."""
    labels = [style.escape_label(label, 12) for label in genome.labels]
    half_widths = _MIN_TICK_SPACING * np.ptp(ax.get_xlim()) * (np.array(list(map(len, labels))) + 0.6) / 2
    shown: list[int] = []
    for code, centre in enumerate(genome.centres):
        if not shown or centre - genome.centres[shown[-1]] >= half_widths[code] + half_widths[shown[-1]]:
            shown.append(code)
    ax.set_xticks(genome.centres[shown], [labels[code] for code in shown], fontsize="small")
    ax.tick_params(axis="x", length=0)
    ax.set_xlabel("Chromosome")
