"""Measure a server at each input length and concurrency, in a closed loop."""
