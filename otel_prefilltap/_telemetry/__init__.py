"""A breakdown in, spans and metrics out; where they go; tenants."""
