"""Time calls one at a time, from Python or from the command line."""
