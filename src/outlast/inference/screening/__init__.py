"""Univariable screening: `inputs` and `terms` read the data, `methods` runs a method, and `table` builds the result.

`results` fits and tests each term, through `fits` and `p_values`. `mixed_model` allows for related samples, by default
if `genotypes` recognises the terms. `scan` tests a large table in blocks of `columns`, by their `scores` under the
`null_model` and the scores' `tails`.
"""

from outlast.inference.screening.table import screen

__all__ = ["screen"]
