"""A fitted regression's predictions as explicit formulas."""
