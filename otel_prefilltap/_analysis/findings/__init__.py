"""Add up the slow calls' lost time by cause, and say what was found."""
