"""Long simulations and side-by-side timings. Run `python -m benchmarks --help` from the project's root."""
