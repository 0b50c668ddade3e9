"""The figures of each group of calls, and whether they meet the SLO."""
