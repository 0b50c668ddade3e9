"""Live trace stores as sources of a report."""
