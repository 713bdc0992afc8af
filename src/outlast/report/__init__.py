"""A fitted model as one self-contained HTML page. The command line imports `tables` without loading Matplotlib."""

lazy from outlast.report.page import write_report

__all__ = ["write_report"]
