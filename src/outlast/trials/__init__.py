"""The tables of a trial: patients at baseline, and the treatment's effect overall and in subgroups."""
