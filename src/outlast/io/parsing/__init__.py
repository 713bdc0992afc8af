"""Parse users' columns: numbers, levels, dates and missing-value codes."""
