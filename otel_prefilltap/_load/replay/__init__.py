"""Send a workload at its own arrival times, in an open loop."""
