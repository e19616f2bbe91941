"""Locks and atomic commits."""
