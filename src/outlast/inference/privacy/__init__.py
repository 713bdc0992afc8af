"""Remove from a fitted regression what describes a small level or stratum."""
