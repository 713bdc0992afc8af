"""The base class of `Ising` and `Potts`: fitting, sampling, and the overfitting measure E."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from outlast import progress
from outlast.errors import InputError, check_integer, check_number, format_count, format_list
from outlast.graphical import sampling
from outlast.graphical.fitting import Prior, fit_parameters
from outlast.graphical.parameters import Codes, Parameters, count_pairs
from outlast.graphical.samples import WeightedSamples, merge_duplicates
from outlast.io.input_types import ArrayLike
from outlast.io.notes import Note, NoteTemplate
from outlast.models.base import Estimator
from outlast.numerics.arrays import Index, Matrix

MAX_SAMPLE_CELLS = 2_000_000_000
_CONSTANT_SITES = NoteTemplate(
    "constant_sites", "These sites are constant, and get no couplings: {sites}.", is_warning=True
)


@dataclass(frozen=True)
class PairwiseFit:
    """`method` is "given" for a model from `from_parameters`. `sample_count` is the total weight of the samples."""

    parameters: Parameters
    names: tuple[str, ...]
    method: str
    prior_width: float
    sample_count: float
    notes: tuple[Note, ...]


class PairwiseModel[Model: PairwiseFit, Samples](Estimator[Model]):
    """`Samples` is the type that `sample` returns."""

    takes_table_and_outcome = False
    title: ClassVar[str]
    _tolerance: ClassVar[float]  # of a pseudo-likelihood fit, in standard errors

    @property
    def method_(self) -> str:
        """The likelihood that was maximised: "exact" or "pseudo"."""
        return self.model_.method

    @property
    def prior_width_(self) -> float:
        return self.model_.prior_width

    @property
    def sites_(self) -> tuple[str, ...]:
        return self.model_.names

    @property
    def notes_(self) -> tuple[str, ...]:
        return tuple(map(str, self.model_.notes))

    def sample(
        self, count: int, sweeps: int = sampling.DEFAULT_SWEEPS, random_state: int | np.random.Generator | None = 0
    ) -> Samples:
        """Draw `count` independent samples, each by `sweeps` Gibbs sweeps. Strong couplings need more sweeps."""
        parameters = self.model_.parameters
        count = check_integer("count", count, 1, MAX_SAMPLE_CELLS // parameters.site_count)
        sweeps = check_integer("sweeps", sweeps, 1, 10**7)
        rng = np.random.default_rng(random_state)
        return self._decode_samples(sampling.sample_gibbs(parameters, count, sweeps, rng))

    def overfitting(
        self, samples: object, prior_width: float, random_state: int | np.random.Generator | None = 0
    ) -> pd.Series:
        """Fit `samples` from this model, and compare the fit's training loss with that of this model as the truth.

        `E` is the fit's loss per sample less the truth's, each with the prior's term. `E_likelihood` omits that term.
        `se` is the standard error from estimating the partition functions, and zero if they were summed exactly.
        """
        codes = self._encode_samples(samples)
        if codes.shape[1] != len(self.sites_):
            raise InputError(
                f"The samples have {format_count(codes.shape[1], 'site')}, and the model {len(self.sites_):,}."
            )
        width = check_number("prior_width", prior_width, 0)
        measures = self._measure_overfitting(codes, width, np.random.default_rng(random_state))
        return pd.Series(measures, ["E", "E_likelihood", "se"])

    def overfitting_curve(
        self, parameters_per_sample: Sequence[float], prior_width: Sequence[float], repeats: int = 10,
        random_state: int | np.random.Generator | None = 0,
    ) -> pd.DataFrame:  # fmt: skip
        """Average `overfitting` over `repeats` simulated data sets, for each sample size and prior width.

        `se` is the standard error of the mean of `E`. At one sample size, all widths use the same data sets.
        """
        truth = self.model_.parameters
        rng = np.random.default_rng(random_state)
        df = truth.site_count * (truth.letter_count - 1) + len(truth.pairs) * (truth.letter_count - 1) ** 2
        bounds = df * truth.site_count / MAX_SAMPLE_CELLS, df / 2
        widths = [check_number("prior_width", width, 0) for width in np.ravel(prior_width).tolist()]
        ratios = [check_number("parameters_per_sample", r, *bounds) for r in np.ravel(parameters_per_sample).tolist()]
        rows = []
        repeats = check_integer("repeats", repeats, 1, 10**6)
        for ratio in progress.track_items(ratios * repeats, "Measuring overfitting"):
            codes = sampling.draw_samples(truth, round(df / ratio), rng)
            rows += [(ratio, width, len(codes), *self._measure_overfitting(codes, width, rng)[:2]) for width in widths]
        keys = ["parameters_per_sample", "prior_width", "samples"]
        groups = pd.DataFrame(rows, columns=[*keys, "E", "E_likelihood"]).groupby(keys)
        return groups.mean().assign(se=groups["E"].sem()).reset_index()

    def _measure_overfitting(self, codes: Codes, width: float, rng: np.random.Generator) -> tuple[float, float, float]:
        truth = self.model_.parameters
        samples = merge_duplicates(codes, truth.letter_count)
        prior = self._build_prior(width, samples)
        fit = fit_parameters(samples, prior, self._get_fitted_option("method"), self._tolerance)[0]
        ratio, se = sampling.estimate_log_partition_ratio(truth, fit, rng)
        excess = ratio + float(np.mean(truth.compute_exponent(codes) - fit.compute_exponent(codes)))
        return excess + (prior.compute_coupling_loss(fit) - prior.compute_coupling_loss(truth)) / len(codes), excess, se

    def _build_prior(self, width: float, samples: WeightedSamples) -> Prior:
        raise NotImplementedError

    def _encode_samples(self, samples: object) -> Codes:
        raise NotImplementedError

    def _decode_samples(self, codes: Codes) -> Samples:
        raise NotImplementedError

    def _validate_model(self) -> None:
        site_count, letter_count = self.model_.parameters.fields.shape
        expected_shape = count_pairs(site_count), letter_count, letter_count
        if self.model_.parameters.pairs.shape != expected_shape or len(self.sites_) != site_count:
            raise ValueError("The shapes of the couplings, fields and site names are inconsistent.")
        self._build_preview()
        self._decode_samples(np.full((1, site_count), letter_count - 1, dtype=np.uint8))


def validate_prior_width(prior_width: object) -> float | None:
    """Return `prior_width` as a number, or None for "auto"."""
    if isinstance(prior_width, str) and prior_width == "auto":
        return None
    return check_number("prior_width, unless it is 'auto',", prior_width, 1e-6, 1e12, include_high=True)


def describe_constant_sites(names: Sequence[str | int], varying_sites: Index) -> list[Note]:
    if not (constant := [names[site] for site in np.setdiff1d(np.arange(len(names)), varying_sites)]):
        return []
    return [_CONSTANT_SITES(sites=format_list(constant, max_items=30))]  # a site's number is not quoted


def validate_parameters(couplings: ArrayLike, fields: ArrayLike | None, ndim: int) -> tuple[Matrix, Matrix]:
    """Return the entries of a user's `couplings` for i < j, and the fields, which default to zero."""
    couplings = np.asarray(couplings, dtype=float)
    if couplings.ndim != ndim or couplings.shape[::2] != couplings.shape[1::2] or min(couplings.shape) < 2:
        axes = "sites by sites" if ndim == 2 else "sites by sites by letters by letters"
        raise InputError(f"couplings must be an array of {axes}, but has shape {couplings.shape}.")
    fields = np.zeros(couplings.shape[::2]) if fields is None else np.asarray(fields, dtype=float)
    if fields.shape != couplings.shape[::2]:
        raise InputError(f"fields must have shape {couplings.shape[::2]}, not {fields.shape}.")
    if not (np.isfinite(couplings).all() and np.isfinite(fields).all()):
        raise InputError("couplings and fields must be finite.")
    if not np.allclose(couplings, couplings.transpose((1, 0, 3, 2)[:ndim])) or couplings.diagonal().any():
        raise InputError("couplings must be symmetric, and zero from a site to itself.")
    return couplings[np.triu_indices(len(couplings), 1)], fields
