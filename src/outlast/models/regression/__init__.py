"""The base classes of the regressions, and the distributions that they predict."""
