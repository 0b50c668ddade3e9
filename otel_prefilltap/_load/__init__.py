"""Send calls on purpose, and cut them into phases with the code that traces live calls."""
