"""Cox regression for the transitions of a multi-state outcome."""
