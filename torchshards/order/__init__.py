"""Which rows each step has: shuffles, mixtures, the run's history and states. It needs no torch."""
