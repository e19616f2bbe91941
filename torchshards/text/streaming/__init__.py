"""`ts.stream`: its order and state, its rows, its batches, and mixtures of streams."""
