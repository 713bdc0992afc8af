"""Allow for residual confounding of a clinical covariate by thousands of genes.

The prior takes each effect to be independent of the design. A treatment that is given according to the genes' risk
breaks that: the fit adjusts for only part of the risk, and credits the treatment with the rest. The part that it does
explain shows the dependence, and the unexplained part is taken to follow the column in the same proportion.
"""

import numpy as np

from outlast.inference.spike_slab.fitting import SpikeSlabFit
from outlast.numerics.arrays import Index, Mask, Vector

MAX_CLINICAL_SHARE = 0.2  # of the patients, and of the columns
MIN_CONFOUNDING_Z = 2.5
BIAS_FACTOR = 2.0  # the column has itself absorbed part of the dependence that the explained risk would show


def find_clinical_columns(fit: SpikeSlabFit, blocks: Index, is_binary: Mask) -> Mask:
    """Mark the penalised columns that are unlike the rest: in a short block, or among a few indicators."""
    design, is_penalised = fit.design, ~fit.unpenalised
    max_count = MAX_CLINICAL_SHARE * min(design.patient_count, design.width)
    is_clinical = is_penalised & (np.bincount(blocks, is_penalised)[blocks] <= max_count)
    is_indicator = is_penalised & is_binary
    if is_indicator.sum() <= max_count:
        is_clinical |= is_indicator
    return is_clinical & (is_clinical.sum() <= 2 * max_count)


def estimate_confounding(fit: SpikeSlabFit, is_clinical: Mask, unexplained_variance: float) -> Vector:
    """Return the size of each column's possible bias: zero, unless it `is_clinical` and follows the others' risk."""
    design, biases = fit.design, np.zeros(fit.design.width)
    is_adjusted = is_clinical | fit.unpenalised
    if not is_clinical.any():
        return biases
    root = np.sqrt(design.family.weight / design.family.weight.sum())
    X = design.X[:, is_adjusted]
    risk = fit.left_out - X @ fit.coef[is_adjusted]
    risk = root * design.family.centre_columns(risk[:, None], design.family.weight)[:, 0]
    projection = np.linalg.pinv(X * root[:, None])
    slopes = projection @ risk
    residual_variance = max(float(np.sum((risk - root * (X @ slopes)) ** 2)), 1e-300)
    variances = np.sum(projection**2, axis=1) * residual_variance / max(design.patient_count - X.shape[1] - 1, 1)
    is_confounded = slopes**2 > MIN_CONFOUNDING_Z**2 * variances
    biases[is_adjusted] = is_confounded * np.abs(slopes) * unexplained_variance / max(float(risk @ risk), 1e-300)
    return BIAS_FACTOR * biases * is_clinical
