"""`DeepSurvival`: an ensemble of feed-forward networks, mixed with additive models and boosted trees."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from outlast.models.deep.architecture import Architecture
from outlast.models.deep.boosting import train_forests
from outlast.models.deep.config import MAX_MEDIUM_ROWS, MAX_SMALL_ROWS
from outlast.models.deep.embedding_bag import PADDING
from outlast.models.deep.estimator import DeepEstimator
from outlast.models.deep.fitting import Component, Run, Trainer
from outlast.models.deep.hazard_table import build_hazard_tables
from outlast.models.deep.relevance import estimate_relevance
from outlast.numerics.arrays import Matrix

MIN_WIDE_VARIABLES = 50  # with fewer, screening and trees gain nothing over the networks
MIN_WIDE_EVENTS = 200  # with fewer, they discard weak effects that ridge would add up
MIN_RAMP_EVENTS = 500  # with fewer, the ramps add more noise than signal
PRIOR_SCALES = (0.3, 0.55, 1.0, 2.0, 5.0)  # candidate prior standard deviations of the linear predictor


class DeepSurvival(DeepEstimator):
    """An ensemble of networks that read each covariate's value and its missingness. Nothing is imputed.

    The predicted curve is a weighted mean of the networks', an additive model's and, with 50 or more covariates
    and 200 events, boosted trees'. Their shares and calibration are chosen on held-out subjects.

    Parameters
    ----------
    likelihood : {"categorical", "flow", "weibull", "lognormal", "exponential"}, default="categorical"
        The distribution of the event time. Competing risks need "categorical".
    preset : {"paper", None}, default=None
        "paper" replaces the defaults by the settings of Miscouridou et al. (2018), and has networks only.
    bins : int, array-like or "auto", default="auto"
        The number or the edges of the categorical head's time bins. "auto" is 8 to 64, by the number of events.
    smoothness : float, default=0.03
        The step standard deviation of the random-walk prior on the weights of adjacent bins.
    flow : sequence of {"linear", "tanh", "planar", "radial"} or "auto", default="auto"
        The layers of `likelihood="flow"`.
    base : {"weibull", "lognormal", "exponential"}, default="weibull"
        The base distribution of the flow.
    hidden : sequence of int or "auto", default="auto"
        The sizes of the hidden layers. "auto" is (64, 64).
    members : int or "auto", default="auto"
        The number of networks. "auto" is 8, or 2 above 100,000 rows.
    dropout : float or "auto", default="auto"
        The dropout rate of the hidden layers. "auto" is 0.3.
    masking : float or "auto", default="auto"
        The probability of masking an observed value during training. "auto" is 0.12.
    weight_decay : float or "auto", default="auto"
        The decoupled weight decay. "auto" is 0.7. On a cohort of over 100,000 rows it is 2.8. If that cohort has a
        `lookback`, it is 0.1, `dropout` is 0.1 and `masking` is 0.02.
    learning_rate : float or "auto", default="auto"
        "auto" is 0.003.
    batch_size : int or "auto", default="auto"
        "auto" is 128 to 4,096, by the number of rows.
    max_epochs : int, default=300
        The maximum number of epochs.
    patience : int or "auto", default="auto"
        The number of epochs without improvement in held-out loss before training stops. "auto" is 8. On a cohort
        of over 100,000 rows it is 3, or 5 with a `lookback`.
    categorical : sequence of str, optional
        Numeric columns to treat as categorical.
    checkpoint : path, optional
        A file for the training state, from which the same fit resumes. It is deleted when the fit ends.
    random_state : int, Generator or None, default=0
        Seeds the folds, the initial weights and the batches.

    Attributes
    ----------
    horizon_ : float
        The 85th percentile of the training event times. `predict` is minus the restricted mean up to this time.
    last_time_ : float
        The longest follow-up time.
    causes_ : tuple of str
        The labels of the competing causes; empty for a single event type.
    columns_used_ : tuple of str
        The columns from which the covariates are read.
    n_rows_, n_events_ : int
        The numbers of training rows and events.
    notes_ : tuple of str
        The notes printed below `summary()`.

    References
    ----------
    Miscouridou, Perotte, Elhadad and Ranganath (2018). Deep survival analysis: nonparametrics and missingness.

    Examples
    --------
    >>> import outlast as ol
    >>> study = ol.simulate.cox_study(300, 4)
    >>> model = ol.DeepSurvival(members=2, max_epochs=5).fit(study.X, study.y)
    >>> model.predict_survival_function(study.X[:3], [0.5, 1]).shape
    (3, 2)
    """

    title = "Deep survival model"
    _defaults = frozendict(members=8, learning_rate=3e-3, weight_decay=0.7, dropout=0.3, masking=0.12, patience=8)

    def _train_components(self, trainer: Trainer) -> list[Component]:
        architecture = trainer.build_architecture()
        if not trainer.config.is_paper and len(trainer.dataset) > MAX_SMALL_ROWS:  # with fewer, cosines overfit
            architecture = replace(architecture, cosine_count=2)
        if trainer.config.is_paper:
            run = trainer.train_ensemble("network", architecture, trainer.build_hyperparameters())
            return [Component.from_run(architecture, run)]
        relevance = forests = None
        event_count = trainer.data.event_count
        is_wide = trainer.layout.variable_count >= MIN_WIDE_VARIABLES and event_count >= MIN_WIDE_EVENTS
        if is_wide and len(trainer.dataset) <= MAX_MEDIUM_ROWS:
            relevance, forests = _screen_and_boost(trainer)
        network = replace(architecture, is_screened=relevance is not None)
        network_run = trainer.train_ensemble("network", network, trainer.build_hyperparameters(), relevance)
        # It is not screened, so it keeps effects that are weak, or that show only beside another covariate.
        additive = replace(architecture, hidden=(), has_ramps=event_count >= MIN_RAMP_EVENTS)
        mixture = [Component.from_run(additive, _train_linear_model(trainer, additive))]
        mixture = _add_component(trainer, mixture, Component.from_run(network, network_run), caution=1.0)
        return mixture if forests is None else _add_component(trainer, mixture, forests, caution=0.0)


def _screen_and_boost(trainer: Trainer) -> tuple[Matrix, Component | None]:
    """Return each member's relevance of each variable, and boosted trees if the head is categorical."""
    dataset = trainer.dataset
    features = dataset.features.take(np.arange(len(dataset)), axis=0)
    tables = build_hazard_tables(trainer.timeline, trainer.data.y, trainer.data.weight)
    shares = 1.0 * np.not_equal(np.asarray(dataset.fold), np.arange(trainer.config.members)[:, None])
    residuals = np.array([[table.compute_residuals(share) for table in tables] for share in shares])
    relevance = estimate_relevance(
        trainer.layout, features, residuals, trainer.data.subject if trainer.data.is_cohort else None
    )
    has_trees = trainer.config.likelihood == "categorical" and bool(np.ptp(features, axis=0).any())
    return relevance, train_forests(trainer, features, tables, relevance) if has_trees else None


def _train_linear_model(trainer: Trainer, architecture: Architecture) -> Run:
    """Weaken the ridge penalty until the held-out loss rises, and return the best run."""
    data = trainer.data
    scale = data.preprocessor.code_scale  # a cohort's rare codes are scaled down, and count as a fraction of a column
    column_count = trainer.layout.rank_start + (scale @ scale if data.is_cohort else np.count_nonzero(scale))
    prior_scales: tuple[float, ...] = PRIOR_SCALES
    if data.event_count >= 100 * column_count:  # the prior hardly matters
        prior_scales = (PRIOR_SCALES[-1] if data.is_cohort else 1.0,)
    elif data.is_cohort and len(data.y) > MAX_MEDIUM_ROWS:  # a search would take longer than the network
        prior_scales = (1.0,)
    hyperparameters = trainer.build_hyperparameters()._replace(
        learning_rate=3 * trainer.config.learning_rate, weight_decay=0.0, dropout=None, masking=None
    )
    subject_count = len(data.y) / data.rows_per_subject
    runs: list[Run] = []
    for number, prior_scale in enumerate(prior_scales, 1):
        hyperparameters = hyperparameters._replace(ridge=column_count / prior_scale**2 / subject_count)
        runs.append(trainer.train_ensemble(f"linear model {number}", architecture, hyperparameters))
        if number > 1 and runs[-1].best_loss > runs[-2].best_loss:
            break
    return min(runs, key=lambda run: run.best_loss)


def _add_component(trainer: Trainer, mixture: list[Component], added: Component, caution: float) -> list[Component]:
    """Give `added` the share that maximises the held-out gain in log-likelihood, less `caution` standard errors."""
    rows = trainer.validation_fold != PADDING
    present = logsumexp([part.log_likelihood for part in mixture], 0, np.array([[part.share] for part in mixture]))
    ratio = np.exp(np.clip(added.log_likelihood - present, -30, 30))[rows]
    subject = np.unique(trainer.data.subject[rows], return_inverse=True)[1]
    shares = np.linspace(0, 1, 11)
    gains = [np.bincount(subject, trainer.data.weight[rows] * np.log(1 - share + share * ratio)) for share in shares]
    share = float(shares[np.argmax([gain.sum() - caution * np.linalg.norm(gain - gain.mean()) for gain in gains])])
    parts = [added._replace(share=share), *(part._replace(share=(1 - share) * part.share) for part in mixture)]
    return [part for part in parts if part.share > 0]
