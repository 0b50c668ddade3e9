"""Results as tables, terminal output and HTML."""
