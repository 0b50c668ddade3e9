"""Give every second of every call to exactly one cause, and say which calls were slow."""
