"""A test bed: engines' own schedulers with a simulated forward pass, and seeded traffic to record on it."""
