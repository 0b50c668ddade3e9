"""Split the wait for a first token, on a server that reports no timing."""
