"""What tracing costs: `python -m benchmarks.cost --help`."""
