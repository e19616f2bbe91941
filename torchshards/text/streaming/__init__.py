"""The parts of `ts.stream`: its rows, its batches, and mixtures of streams."""
