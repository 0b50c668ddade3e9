"""Who is slow, why, and what to change."""
