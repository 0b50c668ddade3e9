"""A thin shell for each HTTP library."""
