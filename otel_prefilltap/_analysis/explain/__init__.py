"""Why one call was slow: its phases, the calls that were in its way, and what is usual for it."""
