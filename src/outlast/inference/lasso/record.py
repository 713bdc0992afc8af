"""The saved record of a regularisation path."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from outlast.numerics.arrays import Index, Matrix, Vector


@dataclass(frozen=True)
class PenaltyPath:
    """The fits along a regularisation path. It contains no patient rows.

    Attributes:
        alphas: The penalties, in decreasing order.
        columns: The indices of the design's columns that are nonzero at any alpha.
        coefs: Alphas by `columns`, on the covariates' original scale.
        gains: The left-out log-likelihood at each alpha, less that at the first; NaN where it was not computed.
    """

    alphas: Vector
    columns: Index
    coefs: Matrix
    gains: Vector

    def to_dense(self, width: int) -> Matrix:
        """Return the coefficients as alphas by all `width` columns of the design."""
        coefs = np.zeros((len(self.alphas), width))
        coefs[:, self.columns] = self.coefs
        return coefs

    def to_frame(self, names: Sequence[str]) -> pd.DataFrame:
        """Return `coefs` indexed by alpha. `names` are those of all the design's columns."""
        return pd.DataFrame(self.coefs, pd.Index(self.alphas, name="alpha"), [names[index] for index in self.columns])
