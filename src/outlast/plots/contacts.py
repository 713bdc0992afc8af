"""The contact map of a Potts or Ising model."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.plots import style
lazy from outlast.graphical import Ising, Potts


def contact_map(
    model: Ising | Potts,
    top: int | None = None,
    *,
    separation: int | None = None,
    known: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot every pair's contact score above the diagonal, and the highest-scoring pairs as dots below it.

    Parameters
    ----------
    top
        The number of dots. By default, the number of sites.
    separation
        The minimum distance along the chain of a top pair: by default 5 for sequences, and 1 for spins.
    known
        A boolean matrix of sites by sites, with the true contacts. Top pairs that are not among them are marked.
    """
    scores = model.contact_scores()
    size = len(scores)
    if separation is None:
        separation = 5 if hasattr(model, "alphabet_") else 1
    if not (isinstance(separation, int | np.integer) and 1 <= separation < size) or (top is not None and top < 1):
        raise InputError(f"top must be 1 or more, and separation a whole number from 1 to {size - 1:,}.")
    if known is not None and (np.shape(known) != scores.shape or not np.isin(known, (0, 1)).all()):
        raise InputError(f"known must be true or false for each of {size:,} by {size:,} sites, such as distances < 8.")
    pairs = np.array(np.triu_indices(size, separation))
    pairs = pairs[:, np.argsort(-scores[*pairs], kind="stable")]
    ranked_scores = scores[*pairs]
    pairs = pairs[:, : top or size]

    ax = style.prepare_axes(ax, 6.0, 5.2)
    extent = (0.5, size + 0.5, size + 0.5, 0.5)
    # Saturate the colour scale, which neighbours in the chain and a few outliers would otherwise dominate.
    max_score = max(ranked_scores[min(size // 10, len(ranked_scores) - 1)], ranked_scores[0] / 3, 1e-12)
    upper_triangle = np.where(np.tri(size, dtype=bool), np.nan, scores)
    image = ax.imshow(upper_triangle, cmap="Blues", vmin=0, vmax=max_score, extent=extent, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="Contact score", shrink=0.7, extend="max")
    ax.plot(extent[:2], extent[:2], color=style.GREY, linewidth=0.5)
    dot_area = float(np.clip((230 / size) ** 2, 3, 80))
    layers = {f"Top {pairs.shape[1]:,} pairs": (pairs, "o", style.COLOURS[0], dot_area)}
    if known is not None:
        is_contact = np.asarray(known, dtype=bool) | np.asarray(known, dtype=bool).T
        is_correct = is_contact[*pairs]
        layers = {
            "Known": (np.argwhere(np.triu(is_contact, 1)).T, "s", "#d9d9d9", (290 / size) ** 2),
            f"Found ({is_correct.sum():,})": (pairs[:, is_correct], "o", style.COLOURS[0], dot_area),
            f"Not known ({(~is_correct).sum():,})": (pairs[:, ~is_correct], "X", style.COLOURS[1], 1.5 * dot_area),
        }
    handles = [
        ax.scatter(x + 1, y + 1, area, colour, marker=marker, linewidths=0)
        for (x, y), marker, colour, area in layers.values()
    ]
    style.add_legend(ax, handles, list(layers))
    ax.set(xlabel="Site", ylabel="Site", xlim=extent[:2], ylim=extent[2:])
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return ax
