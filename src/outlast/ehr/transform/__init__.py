"""The transform from records to rows, as SQL that every engine runs.

A row depends on nothing recorded after the end of its period, except through its `time` and `event`.
"""
