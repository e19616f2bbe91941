"""Reads documents from files, pipes and iterables."""
