"""Survival analysis that corrects for overfitting by default.

Every import here is lazy, so importing the package, or asking the command line for help, loads no numerical library.
"""

lazy import outlast.ehr as ehr
lazy import outlast.graphical as graphical
lazy import outlast.metrics as metrics
lazy import outlast.plots as plots
lazy import outlast.replica as replica
lazy import outlast.simulate as simulate
lazy from outlast.data.outcome import Outcome
lazy from outlast.data.start_stop import StartStopRows, build_start_stop_rows
lazy from outlast.errors import (
    ConvergenceError,
    InputError,
    ModelFileError,
    OutlastError,
    OutlastWarning,
    PrivacyWarning,
)
lazy from outlast.evaluation import compare, evaluate
lazy from outlast.graphical import Ising, Potts
lazy from outlast.inference.screening import screen
lazy from outlast.io.tables import read_table, write_table
lazy from outlast.io.tables.joining import join_samples
lazy from outlast.io.tables.parquet import scan_parquet
lazy from outlast.io.tables.plink import read_plink
lazy from outlast.io.version import __version__ as __version__
lazy from outlast.models.competing_risks.cause_specific import CauseSpecificCox
lazy from outlast.models.competing_risks.fine_gray import FineGray
lazy from outlast.models.cox.estimator import Cox
lazy from outlast.models.deep import DeepSurvival, LatentSurvival
lazy from outlast.models.glm.classifiers import Logistic, Ordinal
lazy from outlast.models.glm.linear import Linear
lazy from outlast.models.glm.poisson import Poisson
lazy from outlast.models.loading import load
lazy from outlast.models.mixture.cure import CureCox
lazy from outlast.models.mixture.frailty import FrailtyCox
lazy from outlast.models.mixture.latent_class import LatentClassCox
lazy from outlast.models.multistate.estimator import MultiStateCox
lazy from outlast.models.nonparametric import (
    AalenJohansen,
    KaplanMeier,
    Turnbull,
    compare_groups,
    compute_pseudo_values,
    gray_test,
    logrank,
    maxcombo,
)
lazy from outlast.models.nonparametric.count_comparison import compare_mean_counts
lazy from outlast.models.nonparametric.mean_count import MeanCumulativeCount
lazy from outlast.models.parametric.estimator import Parametric
lazy from outlast.models.regression.nested import compare_nested_models
lazy from outlast.report import write_report
lazy from outlast.trials.analysis import TrialResults, analyze_trial
lazy from outlast.trials.baseline import describe_covariates
lazy from outlast.trials.subgroups import estimate_subgroup_effects

__all__ = [
    "AalenJohansen",
    "CauseSpecificCox",
    "ConvergenceError",
    "Cox",
    "CureCox",
    "DeepSurvival",
    "FineGray",
    "FrailtyCox",
    "InputError",
    "Ising",
    "KaplanMeier",
    "LatentClassCox",
    "LatentSurvival",
    "Linear",
    "Logistic",
    "MeanCumulativeCount",
    "ModelFileError",
    "MultiStateCox",
    "Ordinal",
    "Outcome",
    "OutlastError",
    "OutlastWarning",
    "Parametric",
    "Poisson",
    "Potts",
    "PrivacyWarning",
    "StartStopRows",
    "TrialResults",
    "Turnbull",
    "analyze_trial",
    "build_start_stop_rows",
    "compare",
    "compare_groups",
    "compare_mean_counts",
    "compare_nested_models",
    "compute_pseudo_values",
    "describe_covariates",
    "ehr",
    "estimate_subgroup_effects",
    "evaluate",
    "graphical",
    "gray_test",
    "join_samples",
    "load",
    "logrank",
    "maxcombo",
    "metrics",
    "plots",
    "read_plink",
    "read_table",
    "replica",
    "scan_parquet",
    "screen",
    "simulate",
    "write_report",
    "write_table",
]
