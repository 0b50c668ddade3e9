"""How much of a blocked client ends up in the server's figures: `python -m benchmarks.lag --help`."""
