"""Regression of an outcome that is one column: classes, numbers or counts."""
