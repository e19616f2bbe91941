"""Locks, atomic commits, object storage and the cache."""
