"""Regression under a spike-and-slab prior: predictions that keep real effects, and a test of every coefficient."""
