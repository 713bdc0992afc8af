"""Cox's likelihood on a table too large for memory.

`partitions` sorts the centred rows to disk by their last risk set. `sweeps` passes over the partitions, and evaluates
each with the ordinary `CoxFamily`. `families` exposes those passes to the pipeline.
"""
