"""The release's version, which model files, cohorts and reports record."""

__version__ = "0.8.0"
