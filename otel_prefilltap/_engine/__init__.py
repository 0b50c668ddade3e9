"""A model of a batching inference engine: what a step costs, how calls are scheduled, and a fit of both."""
