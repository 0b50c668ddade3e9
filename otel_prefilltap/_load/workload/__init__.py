"""The calls that replay sends: read from a table or from traces, then reshaped."""
