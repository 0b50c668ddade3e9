"""Whether the report names the right cause: on planted situations, on recordings, and on a real fleet."""
