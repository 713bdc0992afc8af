"""The keys that format 7 added for splines in time and penalised splines."""

from outlast.io.model_files.records import Record


def add_spline_keys(kind: str, content: Record) -> Record:
    """Return the `content` of a regression of the file tag `kind`, without such splines."""
    options, fitted = content["options"], content["fitted"]
    if kind == "Cox":
        options = {"time_splines": None, "time_knots": None} | options
    parts = [{"smooth": None} | part for part in fitted["parts"]]
    return content | {"options": options, "fitted": fitted | {"parts": parts}}
