"""Fit one likelihood on one complete table, without a penalty."""

from dataclasses import dataclass

from outlast.inference.calibration import Calibration, compute_left_out_scores
from outlast.inference.config import FitConfig
from outlast.inference.lasso.record import PenaltyPath
from outlast.inference.likelihood import CorrectionChoice, Inference, Likelihood
from outlast.inference.penalty_mask import PenaltyMask
from outlast.numerics.arrays import Matrix, Vector

PREDICTION_ONLY = CorrectionChoice("none", "The model was fitted only to predict.", is_calibrated=True)


@dataclass(frozen=True)
class LikelihoodFit:
    """The fit of one likelihood, penalised or not, on a complete table or pooled over imputed ones.

    Attributes:
        calibrations: One for each linear predictor. Without them, predictions use `inference.parameters`.
        scores: The left-out predictors of each calibrated table, as predictors by episodes.
        alpha: The penalty of a penalised fit.
        paths: For a lasso or elastic net, one for each linear predictor.
        missing_information: For an unpenalised fit of imputed tables, `Part.missing_information` of each predictor.
    """

    likelihood: Likelihood
    inference: Inference
    calibrations: tuple[Calibration, ...] = ()
    scores: tuple[Matrix, ...] = ()
    alpha: float | None = None
    paths: tuple[PenaltyPath, ...] = ()
    imputation_count: int = 0
    missing_information: tuple[Vector, ...] = ()


def build_fit(likelihood: Likelihood, inference: Inference, calibrations: tuple[Calibration, ...]) -> LikelihoodFit:
    scores = compute_left_out_scores(calibrations, likelihood.X) if calibrations else None
    return LikelihoodFit(likelihood, inference, calibrations, () if scores is None else (scores,))


def fit_unpenalised(
    likelihood: Likelihood, choice: CorrectionChoice, mask: PenaltyMask, config: FitConfig
) -> LikelihoodFit:
    bias, uses_wald = None, config.correction is None
    if choice.method != "none" and config.only_to_predict and likelihood.has_leave_one_out:
        choice, uses_wald = PREDICTION_ONLY, True
    elif choice.method != "none":
        bias = likelihood.estimate_bias(choice.method, config.random_state, config.only_to_predict)
    inference = likelihood.infer(bias, choice, uses_wald)
    if not choice.is_calibrated:
        return LikelihoodFit(likelihood, inference)
    calibrations = likelihood.calibrate(bias, mask, config.penalty is not None, config.random_state)
    return build_fit(likelihood, inference, calibrations)
