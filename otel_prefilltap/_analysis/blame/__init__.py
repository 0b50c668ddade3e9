"""Who waited for whom."""
