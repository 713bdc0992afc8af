"""Estimate the memory of a fit from its shape and options, before its large arrays are allocated.

The numbers of copies are those that a fit holds at its peak, rounded down, so that no feasible fit is refused.
"""

from outlast.inference.config import FitConfig
from outlast.numerics.memory import require_memory

DESIGN_COPIES = frozendict(minimal=1, corrected=2, imputed=4, joint=3)
SQUARE_COPIES = frozendict(minimal=5, corrected=9)
SPARSE_REMEDY = "pass columns that are mostly zero as a SciPy sparse matrix"


def require_design_memory(row_count: int, width: int, is_complete: bool, config: FitConfig) -> None:
    """Raise InputError if the copies of a dense design do not fit."""
    is_wide = 2 * width >= row_count
    kind = "minimal" if config.correction is None or config.selects_columns or is_wide else "corrected"
    remedy = f"use fewer rows or covariates, {SPARSE_REMEDY}, or fit Cox in chunks with scan_parquet"
    if not is_complete and config.missing == "impute" and not is_wide:
        kind, remedy = "imputed", "use fewer rows or covariates, or missing='indicator' in place of imputation"
    require_memory(8 * DESIGN_COPIES[kind] * row_count * width, _describe_fit(row_count, width), remedy)


def require_densified_memory(row_count: int, width: int) -> None:
    """Raise InputError if a model that has no sparse solver cannot make its design dense."""
    remedy = "this model needs a dense design, so use fewer rows or covariates, or select them with a lasso Cox fit"
    require_memory(8 * DESIGN_COPIES["joint"] * row_count * width, _describe_fit(row_count, width), remedy)


def require_solver_memory(row_count: int, width: int, likelihood_count: int, config: FitConfig) -> None:
    """Raise InputError if the square matrices of a fit do not fit. Their side is the shorter one of the design."""
    if config.selects_columns:
        return
    size = min(row_count, width)
    copies = SQUARE_COPIES["minimal" if config.correction is None or config.penalty == "ridge" else "corrected"] + 2 * (
        likelihood_count - 1
    )
    remedy = f"it holds {size:,} x {size:,} matrices, so use penalty='lasso' (--penalty lasso), or fewer covariates"
    require_memory(8 * copies * size**2, _describe_fit(row_count, width), remedy)


def _describe_fit(row_count: int, width: int) -> str:
    return f"A fit of {row_count:,} rows by {width:,} columns"
