"""Predict what a change would do, by running the traced calls through the fitted engine model again."""
