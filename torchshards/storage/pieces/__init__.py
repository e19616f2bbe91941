"""Fetching and decoding the pieces of files that native readers ask for."""
