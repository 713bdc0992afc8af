"""The SQL engines. All SQL is written once, in Spark's dialect, which macros adapt to DuckDB."""

from outlast.ehr.engines.base import Engine, Source
from outlast.errors import InputError, redact_passwords
lazy from outlast.ehr.engines.duckdb import DuckDB
lazy from outlast.ehr.engines.spark import Spark

__all__ = ["Engine", "Source", "open_engine"]


def open_engine(engine: object) -> Engine:
    """Start an engine from "duckdb", "spark", a Spark master's URL, or a SparkSession."""
    if isinstance(engine, Engine):
        return engine
    name = engine.lower() if isinstance(engine, str) else ""
    if name == "duckdb":
        return DuckDB()
    if not (name.startswith(("spark", "local", "yarn", "k8s://", "sc://")) or hasattr(engine, "newSession")):
        raise InputError(
            "engine must be 'duckdb', 'spark', a Spark master's URL or a SparkSession, not "
            f"{redact_passwords(repr(engine))}."
        )
    try:
        return Spark(engine)
    except ImportError as error:
        raise InputError('Spark is not installed. In a clone of outlast, run: pip install ".[spark]"') from error
