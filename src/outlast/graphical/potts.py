"""The Potts model of a multiple sequence alignment."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from outlast.errors import InputError, check_number, format_count
from outlast.graphical import alignments, base
from outlast.graphical.fitting import Method, Prior, check_size, fit_parameters
from outlast.graphical.parameters import Codes, Parameters, build_symmetric_matrix, count_pairs
from outlast.graphical.samples import WeightedSamples, merge_duplicates, reweight_by_identity
from outlast.io.input_types import ArrayLike
from outlast.io.noted_frame import attach_notes
from outlast.io.notes import NoteTemplate, emit_warnings
from outlast.numerics.arrays import Matrix

# The default prior variance of a coupling, times (letters - 1) (sites - 1). A protein's logits then have variance 2.
PRIOR_VARIANCE_SCALE = 40.0
FIELD_PRECISION = 0.1  # keeps the field of an unobserved letter finite
_FEW_SEQUENCES = NoteTemplate(
    "few_sequences",
    "The alignment is worth only {total_weight:count independent sequence} for {site_count:,} sites. Most of its top "
    "pairs may be noise; find more, and more varied, sequences.",
    is_warning=True,
)


@dataclass(frozen=True)
class PottsModel(base.PairwiseFit):
    sequence_count: int
    alphabet: str


@dataclass(repr=False, eq=False)
class Potts(base.PairwiseModel[PottsModel, list[str]]):
    """The Potts model of aligned sequences, for direct coupling analysis (DCA) and contact prediction.

    p(x) is proportional to exp(sum of h_i(x_i) + sum over i < j of J_ij(x_i, x_j)).

    Parameters
    ----------
    prior_width : float or "auto", default="auto"
        Each of the q entries of J has a normal prior with standard deviation prior_width / sqrt(q). "auto" makes its
        variance 40 / ((letters - 1) (sites - 1)).
    identity : float or None, default=0.8
        A sequence's weight is one over the number that match it at this fraction of the sites. None disables this.
    alphabet : str, default="auto"
        "protein", "dna", "rna", or the letters themselves, with any gap "-" first. "auto" infers it from the data.
    method : {"auto", "exact", "pseudo"}, default="auto"
        "exact" sums over every state, and "pseudo" maximises the pseudo-likelihood. "auto" is exact up to 2^16 states.

    Attributes
    ----------
    couplings_ : ndarray of shape (sites, sites, letters, letters)
        J, in the zero-sum gauge. The array is rebuilt on each access.
    fields_ : ndarray of shape (sites, letters)
        h.
    alphabet_ : str
        The letters, in the order of the arrays' axes.
    n_sequences_ : int
        The number of sequences.
    effective_sequences_ : float
        The sum of the sequences' weights.
    sites_ : tuple of str
        The site numbers, from "1".
    method_ : str
        The likelihood that was maximised: "exact" or "pseudo".
    prior_width_ : float
        The prior width that was used.
    notes_ : tuple of str
        The notes printed below `contacts()`.

    References
    ----------
    Ekeberg, Lövkvist, Lan, Weigt and Aurell (2013). Improved contact prediction in proteins: using pseudolikelihoods
    to infer Potts models. Physical Review E 87, 012707.

    Examples
    --------
    >>> import numpy as np
    >>> import outlast as ol
    >>> J = np.zeros((12, 12, 4, 4))
    >>> J[1, 10] = J[10, 1] = 1.5 * np.eye(4)[::-1]
    >>> sequences = ol.Potts.from_parameters(J, alphabet="ACGU").sample(500)
    >>> ol.Potts().fit(sequences).contacts().loc[0, ["site", "other"]].tolist()
    [2, 11]
    """

    model_type = PottsModel
    title = "Potts model"
    _tolerance = 0.02

    prior_width: float | Literal["auto"] = "auto"
    identity: float | None = 0.8
    alphabet: str = "auto"
    method: Method = "auto"

    def fit(self, X: object, y: None = None) -> Self:
        """Fit a list or mapping of aligned strings. Lower-case letters and dots are insertions, and are removed."""
        width = base.validate_prior_width(self.prior_width)
        table = alignments.parse_sequences(X)
        identity = None if self.identity is None else check_number("identity", self.identity, 0, 1, include_high=True)
        alphabet = alignments.choose_alphabet(table, self.alphabet)
        sequence_count, site_count = table.shape
        check_size(site_count, len(alphabet))
        if site_count < 2:
            raise InputError(
                f"The alignment has {format_count(site_count, 'site')} besides its insertions; couplings need two."
            )
        codes, notes = alignments.encode_letters(table, alphabet)
        samples = merge_duplicates(codes, len(alphabet))
        if identity is not None:
            samples = reweight_by_identity(samples, identity)
        if width is None:
            variance = PRIOR_VARIANCE_SCALE / (len(alphabet) - 1) / (site_count - 1)
            width = float(np.sqrt(_count_entries(samples) * variance))
        parameters, method = fit_parameters(samples, self._build_prior(width, samples), self.method, self._tolerance)
        numbers = range(1, site_count + 1)
        notes += base.describe_constant_sites(numbers, samples.varying_sites)
        if (total_weight := samples.total_weight) < site_count:
            notes.append(_FEW_SEQUENCES(total_weight=total_weight, site_count=site_count))
        emit_warnings(notes)
        names = tuple(map(str, numbers))
        self.model_ = PottsModel(parameters, names, method, width, total_weight, tuple(notes), sequence_count, alphabet)
        return self

    @classmethod
    def from_parameters(
        cls, couplings: ArrayLike, fields: ArrayLike | None = None, alphabet: str = "protein", **options: Any
    ) -> Self:
        """Build a model with known parameters, to sample from or to measure overfitting against."""
        pairs, fields = base.validate_parameters(couplings, fields, 4)
        letters = alignments.resolve_alphabet(alphabet)
        if len(letters) != fields.shape[1]:
            raise InputError(f"The couplings are for {fields.shape[1]} letters, but the alphabet is {letters!r}.")
        estimator = cls(alphabet=alphabet, **options)
        names = tuple(map(str, range(1, len(fields) + 1)))
        parameters = Parameters(fields, pairs).to_zero_sum_gauge()
        estimator.model_ = PottsModel(parameters, names, "given", np.nan, 0, (), 0, letters)
        return estimator

    @property
    def couplings_(self) -> Matrix:
        return self.model_.parameters.to_tensor()

    @property
    def fields_(self) -> Matrix:
        return self.model_.parameters.fields

    @property
    def alphabet_(self) -> str:
        return self.model_.alphabet

    @property
    def n_sequences_(self) -> int:
        return self.model_.sequence_count

    @property
    def effective_sequences_(self) -> float:
        return self.model_.sample_count

    def contact_scores(self) -> Matrix:
        """Return sites by sites: the Frobenius norm of each J_ij without gaps, with the average product correction.

        The correction (APC) removes the part of a norm that is due to each site's entropy and to phylogeny. Constant
        sites and the diagonal score zero.
        """
        start = int(self.alphabet_[0] == "-")
        pairs = self.model_.parameters.pairs[:, start:, start:]
        norms = build_symmetric_matrix(np.sqrt(np.einsum("kab,kab->k", pairs, pairs)), len(self.sites_))
        if (coupled_count := np.count_nonzero(norms.any(axis=1))) < 3:  # every corrected score would be zero
            return norms
        totals = norms.sum(axis=1)
        scores = norms - np.outer(totals, totals) / totals.sum() * coupled_count / (coupled_count - 1)
        np.fill_diagonal(scores, 0.0)
        return scores

    def contacts(self, separation: int = 5) -> pd.DataFrame:
        """Return every pair of sites at least `separation` apart, numbered from 1, in descending order of score."""
        scores = self.contact_scores()
        first, second = np.triu_indices(len(scores), int(check_number("separation", separation, 1, include_low=True)))
        pairs = pd.DataFrame({"site": first + 1, "other": second + 1, "score": scores[first, second]})
        return attach_notes(pairs.sort_values("score", ascending=False, kind="stable", ignore_index=True), self.notes_)

    def _build_prior(self, width: float, samples: WeightedSamples) -> Prior:
        return Prior(_count_entries(samples) / width**2, FIELD_PRECISION)

    def _encode_samples(self, samples: object) -> Codes:
        return alignments.encode_letters(alignments.parse_sequences(samples), self.alphabet_)[0]

    def _decode_samples(self, codes: Codes) -> list[str]:
        return [row.tobytes().decode() for row in np.frombuffer(self.alphabet_.encode(), np.uint8)[codes]]

    def _build_preview(self) -> pd.DataFrame:
        return self.contacts().head(10)


def _count_entries(samples: WeightedSamples) -> int:
    return count_pairs(samples.site_count) * samples.letter_count**2
