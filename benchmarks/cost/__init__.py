"""What tracing costs: `python -m benchmarks.cost --help`. docs/measurements.md has the method and the figures."""
