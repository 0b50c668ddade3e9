"""One model of an inference engine: the cost of a step, a scheduler and a fit. No I/O."""
