"""Checks that calls are traced and their spans arrive."""
