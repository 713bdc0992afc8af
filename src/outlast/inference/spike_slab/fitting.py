"""Fit a design under the spike-and-slab prior, in the space of its rows or of its coefficients."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outlast.inference.design import Design
from outlast.inference.leave_out import clip_left_out
from outlast.inference.ridge.fitting import Ridge, RidgeFit
from outlast.inference.spike_slab.dual import DualModel
from outlast.inference.spike_slab.long_tails import discount_long_tails
from outlast.inference.spike_slab.posterior import GaussianModel, Posterior, fit_posterior
from outlast.inference.spike_slab.primal import PrimalModel
from outlast.inference.spike_slab.prior import Prior
from outlast.inference.spike_slab.rows import FamilyBuilder
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Vector

MAX_DUAL_PATIENTS_PER_COLUMN = 3  # with more, a row's predictor is certain enough for a quadratic expansion
MAX_OPTIONAL_DUAL_ROWS = 3000


@dataclass(frozen=True)
class SpikeSlabFit:
    """The posterior of a design's columns that are not `unpenalised`. `coef` has the posterior mean of all columns."""

    design: Design
    unpenalised: Mask
    posterior: Posterior

    @cached_property
    def coef(self) -> Vector:
        coef = np.empty(self.design.width)
        coef[~self.unpenalised] = self.posterior.mean
        if self.unpenalised.any():
            coef[self.unpenalised] = self.posterior.model.estimate_unpenalised()[0]
        return coef / np.sqrt(self.design.variance)

    @cached_property
    def fitted(self) -> Vector:
        return linalg.matvec(self.design.X, self.coef)

    @cached_property
    def left_out(self) -> Vector:
        return clip_left_out(self.fitted + self.posterior.model.compute_left_out_move(self.fitted), self.fitted)


def fit_spike_slab(
    design: Design,
    strata: Index,
    unpenalised: Mask,
    blocks: Index,
    pilot: RidgeFit | None = None,
    *,
    has_slabs: bool = True,
    build_family: FamilyBuilder | None = None,
) -> SpikeSlabFit:
    """Fit a design of any shape. `strata` and `blocks` code the rows and the columns. A `pilot` saves iterations."""
    blocks, row_count = encode_blocks(blocks, unpenalised), len(design.X)
    is_uncertain = design.patient_count <= MAX_DUAL_PATIENTS_PER_COLUMN * design.width
    model: GaussianModel
    if row_count <= design.width + 5 or (is_uncertain and row_count <= MAX_OPTIONAL_DUAL_ROWS):
        model = DualModel(design, unpenalised, blocks, strata, pilot, build_family)
    else:
        pilot = pilot or Ridge(design).fit()  # it penalises every column, since one may separate the outcomes
        dispersion = design.estimate_dispersion(pilot.left_out)
        model = PrimalModel(design, unpenalised, dispersion, pilot.coef, pilot.minimum.point)
    max_coef = 0.0 if pilot is None else float(np.abs(pilot.coef * np.sqrt(design.variance)).max())
    posterior = fit_posterior(model, Prior.build(blocks, max_coef, has_slabs), None)
    return SpikeSlabFit(design, unpenalised, discount_long_tails(posterior))


def encode_blocks(blocks: Index, unpenalised: Mask) -> Index:
    """Return consecutive codes for the `blocks` of the penalised columns."""
    return np.unique(blocks[~unpenalised], return_inverse=True)[1]
