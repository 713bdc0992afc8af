"""The Ising model."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.data.encoding import Frame
from outlast.data.privacy.small_groups import MIN_SUBJECTS, is_small_group
from outlast.errors import InputError, check_option, format_count
from outlast.graphical import base
from outlast.graphical.correction import estimate_corrected_couplings, fit_fields
from outlast.graphical.fitting import Method, Prior, check_size, fit_parameters
from outlast.graphical.parameters import Codes, Parameters, build_symmetric_matrix, count_pairs
from outlast.graphical.samples import WeightedSamples, merge_duplicates
from outlast.inference.estimates import adjust_false_discovery
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.noted_frame import attach_notes
from outlast.io.notes import Note, NoteTemplate, emit_warnings
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.solvers.threads import limit_blas_threads

SPINS = np.array([-1, 1])
MAX_SITES_PER_SAMPLE = 0.8  # for correction and tests
NEGLIGIBLE_BIAS_RATIO = 0.01  # sites per sample of the rarest spin, below which the exact fit is not corrected
_UNCORRECTED = NoteTemplate(
    "uncorrected", "This is the maximum a posteriori fit. For standard errors and tests, use correction='replica'."
)
_FEW_SAMPLES = NoteTemplate(
    "few_samples", "{problem}. They are shrunk by the prior, and have no p-values.", is_warning=True
)
_NEGLIGIBLE_BIAS = NoteTemplate("negligible_bias", "With so many samples, the exact fit needs no correction.")
_CORRECTED = NoteTemplate(
    "corrected", "The couplings are corrected for overfitting, site by site, by the replica theory."
)
_UNTESTED_PAIRS = NoteTemplate(
    "untested_pairs",
    "Not tested: {pair_count:count pair}. Most often some spins always agree or always differ, so that their couplings "
    "cannot be told apart.",
    is_warning=True,
)
_REDACTED_SITES = NoteTemplate(
    "redacted_sites",
    "The model file sets to zero the couplings of sites whose rarer spin is in fewer than {min_count} samples: "
    "{names}.",
)
_KEEP_PRIVATE = NoteTemplate("keep_private", "For those couplings, save the fitted model with keep_private=True.")


@dataclass(frozen=True)
class IsingModel(base.PairwiseFit):
    """`parameters` has the reported couplings. `uncorrected`, `se` and `p` have an entry for each pair i < j.

    `small_sites` has the index and the majority spin of each site whose minority spin is in fewer than five samples.
    """

    uncorrected: Vector
    se: Vector
    p: Vector
    small_sites: tuple[tuple[int, int], ...] = ()

    @property
    def couplings(self) -> Vector:
        return self.parameters.pairs[:, 1, 1].astype(float)


@dataclass(repr=False, eq=False)
class Ising(base.PairwiseModel[IsingModel, Index]):
    """The Ising model of binary variables, with couplings corrected for overfitting and tested.

    For spins of -1 and +1, p(s) is proportional to exp(sum of h_i s_i + sum over i < j of J_ij s_i s_j).

    Parameters
    ----------
    prior_width : float or "auto", default="auto"
        Each of the q couplings has a normal prior with standard deviation prior_width / sqrt(q). "auto" makes that
        standard deviation 1, or 1 / sqrt(sites) if there are more than 0.8 sites per sample.
    method : {"auto", "exact", "pseudo"}, default="auto"
        "exact" sums over every state, and "pseudo" maximises the pseudo-likelihood. "auto" is exact up to 16 sites.
    correction : {"auto", "replica", None}, default="auto"
        "replica" removes the couplings' inflation and tests them. None gives the maximum a posteriori fit. "auto"
        corrects unless `prior_width` is a number.

    Attributes
    ----------
    couplings_ : ndarray of shape (sites, sites)
        J, corrected if `correction` applies.
    couplings_uncorrected_ : ndarray of shape (sites, sites)
        The maximum a posteriori estimate of J.
    couplings_se_ : ndarray of shape (sites, sites)
        The standard errors of the corrected couplings; NaN for a pair that was not tested.
    fields_ : ndarray of shape (sites,)
        h.
    sites_ : tuple of str
        The names of the sites.
    method_ : str
        The likelihood that was maximised: "exact" or "pseudo".
    prior_width_ : float
        The prior width that was used.
    notes_ : tuple of str
        The notes printed below `summary()`.

    References
    ----------
    Coolen (2019). Replica analysis of overfitting in survival analysis and other generalized linear models.

    Examples
    --------
    >>> import outlast as ol
    >>> truth = ol.Ising.from_parameters([[0, 0.6, 0], [0.6, 0, 0], [0, 0, 0]])
    >>> model = ol.Ising().fit(truth.sample(400))
    >>> model.edges(fdr=0.01).index.tolist()
    [('x0', 'x1')]
    """

    model_type = IsingModel
    title = "Ising model"
    _tolerance = 1e-3

    prior_width: float | Literal["auto"] = "auto"
    method: Method = "auto"
    correction: Literal["auto", "replica"] | None = "auto"

    def fit(self, X: TableLike, y: None = None) -> Self:
        """Fit a table of samples by sites, coded as 0 and 1 or as -1 and +1."""
        check_option("correction", self.correction, ("auto", "replica", None))
        width = base.validate_prior_width(self.prior_width)
        names, codes = _read_spins(X)
        samples = merge_duplicates(codes, 2)
        varying_count = len(samples.varying_sites)
        is_testable = varying_count <= MAX_SITES_PER_SAMPLE * len(codes)
        problem = format_count(len(codes), "sample")
        problem += f" are too few to correct or test the couplings of {varying_count:,} sites"
        if self.correction == "replica" and not is_testable:
            raise InputError(f"{problem}; use correction='auto'.")
        should_correct = self.correction == "replica" or (self.correction == "auto" and width is None)
        width = width or float(np.sqrt(count_pairs(len(names)) / (1 if is_testable else len(names))))
        parameters, method = fit_parameters(samples, self._build_prior(width, samples), self.method, self._tolerance)
        model = _build_untested_model(parameters, names, method, width, len(codes))
        notes = base.describe_constant_sites(names, samples.varying_sites)
        if not should_correct:
            notes.append(_UNCORRECTED())
        elif is_testable:
            model = _correct_model(model, SPINS[codes].astype(float), samples, notes)
        else:
            notes.append(_FEW_SAMPLES(problem=problem))
        spin_counts = np.round(samples.frequencies * len(codes))
        indices = np.flatnonzero(is_small_group(spin_counts.min(axis=1))).tolist()
        small_sites = tuple((site, int(SPINS[spin_counts[site].argmax()])) for site in indices)
        emit_warnings(notes)
        self.model_ = replace(model, notes=tuple(notes), small_sites=small_sites)
        return self

    @classmethod
    def from_parameters(cls, couplings: ArrayLike, fields: ArrayLike | None = None, **options: Any) -> Self:
        """Build a model with known parameters, to sample from or to measure overfitting against."""
        parameters = _build_parameters(*base.validate_parameters(couplings, fields, 2))
        estimator = cls(**options)
        names = tuple(f"x{site}" for site in range(parameters.site_count))
        estimator.model_ = _build_untested_model(parameters, names, "given", np.nan, 0)
        return estimator

    @property
    def couplings_(self) -> Matrix:
        return build_symmetric_matrix(self.model_.couplings, len(self.sites_))

    @property
    def couplings_uncorrected_(self) -> Matrix:
        return build_symmetric_matrix(self.model_.uncorrected, len(self.sites_))

    @property
    def couplings_se_(self) -> Matrix:
        return build_symmetric_matrix(self.model_.se, len(self.sites_))

    @property
    def fields_(self) -> Vector:
        return self.model_.parameters.fields[:, 1].astype(float)

    def contact_scores(self) -> Matrix:
        """Return the absolute couplings, as sites by sites."""
        return np.abs(self.couplings_)

    def summary(self) -> pd.DataFrame:
        """Return a row for each pair of sites. `p_adjusted` is the Benjamini-Hochberg adjustment over all pairs."""
        model = self.model_
        pair_names = np.array(self.sites_, dtype=object)[np.array(np.triu_indices(len(self.sites_), 1))]
        index = pd.MultiIndex.from_arrays(pair_names, names=["site", "other"])
        table = {"coupling": model.couplings, "se": model.se, "p": model.p}
        table |= {"p_adjusted": adjust_false_discovery(model.p), "coupling_uncorrected": model.uncorrected}
        return attach_notes(pd.DataFrame(table, index), model.notes)

    def edges(self, fdr: float = 0.05) -> pd.DataFrame:
        """Return the rows of `summary` that are significant at false discovery rate `fdr`, sorted by p-value."""
        table = self.summary()
        if table["p"].isna().all():
            raise InputError(f"This model's couplings were not tested. {' '.join(self.notes_[-1:])}".strip())
        return table[table["p_adjusted"] <= step_function.check_fraction(fdr, "fdr")].sort_values("p", kind="stable")

    def _redact_model(self) -> IsingModel:
        """Uncouple the small sites, since the signs of their couplings reveal the spins of their few samples."""
        model = self.model_
        if not model.small_sites:
            return model
        majority_spins = np.zeros(len(model.names))
        for site, spin in model.small_sites:
            majority_spins[site] = spin
        is_small = majority_spins != 0
        fields = self.fields_ + self.couplings_ @ majority_spins
        fields[is_small] = majority_spins[is_small] * np.log(model.sample_count) / 2
        is_redacted = is_small[np.array(np.triu_indices(len(is_small), 1))].any(axis=0)
        return replace(
            model,
            parameters=_build_parameters(np.where(is_redacted, 0.0, model.parameters.pairs[:, 1, 1]), fields),
            uncorrected=np.where(is_redacted, 0.0, model.uncorrected),
            se=np.where(is_redacted, np.nan, model.se),
            p=np.where(is_redacted, np.nan, model.p),
            notes=(*model.notes, *self._build_omission_notes(), _KEEP_PRIVATE()),
            small_sites=(),
        )

    def _describe_omissions(self) -> list[str]:
        return list(map(str, self._build_omission_notes()))

    def _build_omission_notes(self) -> list[Note]:
        names = [self.sites_[site] for site, _ in self.model_.small_sites]
        return [_REDACTED_SITES(min_count=MIN_SUBJECTS, names=names)] if names else []

    def _build_prior(self, width: float, samples: WeightedSamples) -> Prior:
        return Prior(count_pairs(samples.site_count) / width**2 / 4, 0.0)  # a pair's matrix has its coupling four times

    def _encode_samples(self, samples: object) -> Codes:
        names, codes = _read_spins(samples)
        return codes[:, [names.index(site) for site in self.sites_]] if sorted(names) == sorted(self.sites_) else codes

    def _decode_samples(self, codes: Codes) -> Index:
        return SPINS[codes]

    def _build_preview(self) -> pd.DataFrame:
        return self.summary().iloc[np.argsort(-np.abs(self.model_.couplings))[:10]]


def _build_parameters(couplings: Vector, fields: Vector) -> Parameters:
    return Parameters(fields[:, None] * SPINS, couplings[:, None, None] * np.outer(SPINS, SPINS))


def _build_untested_model(
    parameters: Parameters, names: tuple[str, ...], method: str, width: float, sample_count: int
) -> IsingModel:
    couplings = parameters.pairs[:, 1, 1].astype(float)
    missing = np.full(len(couplings), np.nan)
    return IsingModel(parameters, names, method, width, sample_count, (), couplings, missing, missing)


def _correct_model(model: IsingModel, spins: Matrix, samples: WeightedSamples, notes: list[Note]) -> IsingModel:
    """Return `model` with corrected and tested couplings, and append to `notes`."""
    sites = samples.varying_sites
    with limit_blas_threads(len(sites)):
        couplings, se, p = estimate_corrected_couplings(spins, sites)
    parameters = model.parameters
    if model.method == "exact" and len(sites) < NEGLIGIBLE_BIAS_RATIO * (samples.frequencies[sites].min() * len(spins)):
        notes.append(_NEGLIGIBLE_BIAS())
    else:
        couplings = np.where(np.isnan(couplings), model.uncorrected, couplings)
        matrix = build_symmetric_matrix(couplings, samples.site_count)
        fields = fit_fields(spins, matrix, sites, parameters.fields[:, 1])
        parameters = _build_parameters(couplings, fields)
        notes.append(_CORRECTED())
    if untested_count := count_pairs(len(sites)) - np.count_nonzero(~np.isnan(p)):
        notes.append(_UNTESTED_PAIRS(pair_count=untested_count))
    return replace(model, parameters=parameters, se=se, p=p)


def _read_spins(X: object) -> tuple[tuple[str, ...], Codes]:
    frame = Frame(X)
    names = frame.names
    check_size(len(names), 2)
    if frame.row_count < 2 or len(names) < 2:
        raise InputError(
            f"Couplings need two samples of two sites, but the table is {frame.row_count} by {len(names)}."
        )
    values = np.column_stack([columns.read_finite_numbers(frame.get_column(j), name) for j, name in enumerate(names)])
    low = -1 if np.count_nonzero(values == -1) > np.count_nonzero(values == 0) else 0
    is_invalid = (values != 1) & (values != low)
    if is_invalid.any():
        j = int(is_invalid.any(axis=0).argmax())
        problem = f"is neither {low} nor 1, but {values[is_invalid[:, j], j][0]:g},"
        remedy = "spins are 0 and 1 throughout, or -1 and +1 throughout"
        columns.reject_rows(is_invalid[:, j], names[j], problem, remedy)
    return names, (values == 1).astype(np.uint8)
