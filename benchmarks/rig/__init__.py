"""A test bed: vLLM's scheduler with a simulated forward pass, and seeded traffic to record on it."""
