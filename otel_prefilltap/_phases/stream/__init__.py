"""The rhythm of a stream's reads."""
