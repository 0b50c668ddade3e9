"""Three tenants on a simulated engine."""
