"""Find the groups of subjects that are too small for a default model file to describe."""
