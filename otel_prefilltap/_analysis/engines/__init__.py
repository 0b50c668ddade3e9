"""Which engine served each call, and a model of that engine where something asks about it."""
