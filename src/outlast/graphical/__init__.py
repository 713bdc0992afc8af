"""Pairwise exponential models: couplings between spins, and contacts between the sites of a protein.

A spin is a site with two letters, so both models use the same fit, sampler and overfitting measure.
"""

from outlast.graphical.alignment_files import read_alignment
from outlast.graphical.ising import Ising
from outlast.graphical.potts import Potts

__all__ = ["Ising", "Potts", "read_alignment"]
