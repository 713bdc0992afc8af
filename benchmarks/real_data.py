"""Compare the default fit with maximum likelihood divided by its kappa, on real tables with covariates as stored.

Each table is fitted whole, and with follow-up cut at its 10% and 30% event times. A fit is checked if it has 10 or more
events per coefficient and no separation. Incomplete rows are dropped, so that both fits use the same data.
"""

import io
import re
import shutil
import subprocess
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

import outlast as ol

from .options import DATA_DIRECTORY
from .reporting import print_header, print_row

MAX_COEF_DIFFERENCE = 0.1  # in standard errors
MAX_SE_DIFFERENCE = 0.15  # relative
MIN_EVENTS_PER_COEFFICIENT = 10
CUTS = (None, 0.3, 0.1)
MODELS = ("Cox", "Logistic", "Parametric", "FineGray")


@dataclass(frozen=True)
class Table:
    """`source` is a file of the data directory or a table of R's `survival`. `status` is an expression in its columns.

    It gives 0 for censoring, 1 for the event and 2 for a competing one. The covariates are all other columns but those
    in `dropped`: identifiers, other outcomes, and what was recorded during follow-up.
    """

    source: str
    time: str
    status: str
    dropped: str = ""
    entry: str | None = None
    subject: str | None = None
    cluster: str | None = None
    lower: str | None = None  # makes `time` the upper end of an interval


SUPPORT_DROPPED = "sno hospdead slos charges totcst totmcst avtisst dnr dnrday sfdm2 surv2m surv6m prg2m prg6m"
TABLES = {
    "rotterdam, death": Table("r_survival/rotterdam.csv", "dtime", "death", "pid rtime recur"),
    "rotterdam, recurrence": Table("r_survival/rotterdam.csv", "rtime", "recur", "pid dtime death"),
    "lung": Table("r_survival/lung.csv", "time", "status - 1"),
    "veteran": Table("r_survival/veteran.csv", "time", "status"),
    "pbc": Table("r_survival/pbc.csv", "time", "(3 - status) % 3", "id"),
    "pbc, complete columns": Table(
        "r_survival/pbc.csv", "time", "(3 - status) % 3", "id trt ascites hepato spiders chol copper alk.phos ast trig"
    ),
    "heart": Table("r_survival/heart.csv", "stop", "event", entry="start", subject="id"),
    "cgd": Table("r_survival/cgd.csv", "tstop", "status", "center random enum", entry="tstart", subject="id"),
    "kidney": Table("r_survival/kidney.csv", "time", "status", "frail", cluster="id"),
    "mgus2, death": Table("r_survival/mgus2.csv", "futime", "death", "id ptime pstat"),
    "mgus2, progression": Table("r_survival/mgus2.csv", "ptime", "pstat + 2 * death * (1 - pstat)", "id futime"),
    "rats": Table("r_survival/rats.csv", "time", "status", cluster="litter"),
    "retinopathy": Table("r_survival/retinopathy.csv", "futime", "status", cluster="id"),
    "ovarian": Table("r_survival/ovarian.csv", "futime", "fustat"),
    "gbsg and rotterdam": Table("gbsg/gbsg.csv", "time", "event"),
    "metabric": Table("metabric/metabric.csv", "time", "event"),
    "nhanes1": Table("nhanes1/nhanes1.csv", "time", "event"),
    "nafld": Table("nafld/nafld1.csv", "futime", "status", "id case.id"),
    "support2": Table(
        "support2/support2.csv.gz", "d.time", "death", SUPPORT_DROPPED + " adlp adls urine glucose bun alb income"
    ),
    "follic": Table("competing/follic.csv", "time", "status"),
    "bmt": Table("competing/bmt.csv", "t2", "d3 * (2 - d2)", "t1 d1 ta da tc dc tp dp"),
    "nki70": Table("nki70/nki70.csv", "time", "event", "pid"),
    "dlbcl": Table("dlbcl/dlbcl.csv.gz", "time", "event", "pid"),
    "nsbcd": Table("nsbcd/nsbcd.csv", "time", "event", "pid"),
    "physionet2012": Table("physionet2012/outcomes.csv", "Length_of_stay", "`In-hospital_death`", "RecordID Survival"),
    "bcdeter": Table("interval/bcdeter.csv", "upper", "upper < 1e9", lower="lower"),
    "miceData": Table("interval/miceData.csv", "u", "u < 1e9", lower="l"),
    "IR_diabetes": Table("interval/IR_diabetes.csv", "right", "right < 1e9", lower="left"),
    "aml": Table("aml", "time", "status"),
    "bladder": Table("bladder", "stop", "event", "enum", cluster="id"),
    "bladder1": Table("bladder1", "stop", "1 * (status == 1)", "recur rtumor rsize enum", "start", "id"),
    "bladder2": Table("bladder2", "stop", "event", "enum", entry="start", subject="id"),
    "capacitor": Table("capacitor", "time", "status", "fail"),
    "cgd0": Table(
        "transform(cgd0, futime = pmin(futime, etime1, na.rm = TRUE))",
        "futime",
        "etime1 > 0",
        "id center random etime2 etime3 etime4 etime5 etime6 etime7",
    ),
    "colon": Table("colon", "time", "status", "study", cluster="id"),
    "diabetic": Table("diabetic", "time", "status", cluster="id"),
    "flchain": Table("flchain", "futime", "death", "chapter"),
    "gbsg": Table("gbsg", "rfstime", "status", "pid"),
    "ifluid": Table("ifluid", "time", "1 + 0 * time"),
    "imotor": Table("imotor", "time", "status"),
    "jasa1": Table("jasa1", "stop", "event", entry="start", subject="id"),
    "mgus": Table("mgus", "futime", "death", "id pcdx pctime"),
    "mgus1": Table("mgus1", "stop", "status", "event enum", entry="start", cluster="id"),
    "myeloid": Table("myeloid", "futime", "death", "id txtime crtime rltime"),
    "myeloma": Table("myeloma", "futime", "death", "id", entry="entry"),
    "nwtco": Table("nwtco", "edrel", "rel", "seqno"),
    "pbcseq": Table("pbcseq", "futime", "(3 - status) % 3", "day", cluster="id"),
    "rats2": Table("rats2", "time2", "status", "obs", entry="time1", cluster="id"),
    "rhDNase": Table(
        "transform(rhDNase[!duplicated(rhDNase$id), ], time = pmin(ivstart, end.dt - entry.dt, na.rm = TRUE))",
        "time",
        "ivstart > 0",
        "id inst ivstop entry.dt end.dt",
    ),
    "stanford2": Table("stanford2", "time", "status", "id"),
    "transplant": Table("transplant", "futime", "(event == 'ltx') + 2 * (event == 'death')"),
    "udca1": Table("udca1", "futime", "status", "id"),
    "udca2": Table("udca2", "futime", "status", "endpoint", cluster="id"),
}


@cache
def read_source(source):
    """Return a table, or None if its file or R is not available."""
    if ".csv" in source:
        return pd.read_csv(DATA_DIRECTORY / source) if (DATA_DIRECTORY / source).exists() else None
    if not shutil.which("Rscript"):
        return None
    script = (
        "items <- data(package = 'survival')$results[, 'Item']; data(list = unique(gsub('.*[(]|[)]', '', items)), "
        f"package = 'survival'); write.csv({source}, row.names = FALSE)"
    )
    return pd.read_csv(io.StringIO(subprocess.check_output(["Rscript", "-e", script], text=True)))


def prepare_fit(table, model_name, cut):
    """Return the estimator's class and the arguments of its `fit`, or None if the model does not apply."""
    data = read_source(table.source)
    status = data.eval(table.status, engine="python").astype(int)
    outcome_columns = {table.time, table.entry, table.subject, table.cluster, table.lower}
    outcome_columns |= set(re.findall(r"[\w-]+", table.status))
    X = data.drop(columns=[name for name in data if name in outcome_columns or name in table.dropped.split()])
    if table.lower:
        if cut is not None or model_name not in ("Cox", "Parametric"):
            return None
        return getattr(ol, model_name), X, ol.Outcome.interval(data[table.lower], data[table.time]), {}
    entry = data[table.entry] if table.entry else pd.Series(-1, data.index)
    end = np.inf if cut is None else data[table.time][status == 1].quantile(cut)
    is_used = (data[table.time] > entry.clip(lower=0)) & (entry < end) & X.notna().all(axis=1)
    data, X, status = data[is_used], X[is_used], (status * (data[table.time] <= end))[is_used]
    time = data[table.time].clip(upper=end)
    roles = {"cluster": data[table.cluster]} if table.cluster else {}
    if table.entry and model_name in ("Logistic", "FineGray"):
        return None
    if model_name == "Logistic":
        return (ol.Logistic, X, status == 1, roles) if (status != 1).any() else None
    if model_name == "FineGray":
        return ol.FineGray, X, ol.Outcome.competing(time.to_numpy(), status.to_numpy()), roles
    extras = {name: data[column] for name, column in (("entry", table.entry), ("subject", table.subject)) if column}
    return getattr(ol, model_name), X, ol.Outcome(time.to_numpy(), (status == 1).to_numpy(), **extras), roles


def compare_fits(table, model_name, cut):
    """Return kappa and the largest differences in a coefficient and a standard error; None for an unchecked fit."""
    if (arguments := prepare_fit(table, model_name, cut)) is None:
        return None
    estimator, X, y, roles = arguments
    if model_name == "Logistic":
        event_count = min(y.sum(), (~y).sum())
    else:
        event_count = np.count_nonzero(y.event if y.cause is None else y.cause == 1)
    if event_count < MIN_EVENTS_PER_COEFFICIENT * (X.nunique() > 1).sum():
        return None
    with warnings.catch_warnings(action="ignore", category=ol.OutlastWarning):
        model = estimator().fit(X, y, **roles)
    summary = model.summary().drop("intercept", errors="ignore").dropna(subset="coef")
    mle, se = summary["coef_uncorrected"], summary["se_uncorrected"]
    kappa = model.overfitting_.kappa
    if event_count < MIN_EVENTS_PER_COEFFICIENT * len(summary) or np.isinf(mle).any():
        return None
    return kappa, (abs(summary["coef"] - mle / kappa) / se).max(), abs(summary["se"] / se - 1).max()


def compare_all_fits(model_name, only=""):
    """Return the result of `compare_fits` for each table whose name matches `only`, at each cut."""
    results = {}
    for name, table in TABLES.items():
        if not re.search(only, name) or read_source(table.source) is None:
            continue
        for cut in CUTS:
            if (result := compare_fits(table, model_name, cut)) is not None:
                results[f"{name}, {'whole' if cut is None else f'cut at {cut:.0%}'}"] = result
    return results


def run(options, checker):
    """Print a row for each model, after a row for each fit that misses a target."""
    print_header("model", "fits checked", "largest kappa", "largest difference in a coefficient", "in a standard error")
    for model_name in MODELS:
        results = compare_all_fits(model_name, options.only)
        rows = {
            name: [fit] for name, fit in results.items() if fit[1] > MAX_COEF_DIFFERENCE or fit[2] > MAX_SE_DIFFERENCE
        }
        for name, fits in (rows | {model_name: list(results.values())}).items():
            kappa, coef_difference, se_difference = np.max(fits, axis=0) if fits else (np.nan, 0, 0)
            coef_cell = checker.check(f"{coef_difference:.3f}", coef_difference <= MAX_COEF_DIFFERENCE)
            se_cell = checker.check(f"{se_difference:.1%}", se_difference <= MAX_SE_DIFFERENCE)
            print_row(name, len(fits), f"{kappa:.3f}", coef_cell, se_cell)
