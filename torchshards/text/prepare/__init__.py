"""Tokenising documents into a corpus on disk."""
