"""Calls in; statistics, blame and a diagnosis out. Returns data, and prints nothing."""
