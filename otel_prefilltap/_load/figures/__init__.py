"""What probe, sweep and replay compute from the calls that they sent."""
