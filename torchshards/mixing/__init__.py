"""Mixtures, without torch: weights, their history, and mixture files."""
