"""Regression of competing risks."""
