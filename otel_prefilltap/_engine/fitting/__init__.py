"""Fit the model to what clients saw, and use the fit to split their waits."""
