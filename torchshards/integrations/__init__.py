"""Adapters for trainers, one module each. Each needs the extra of its name."""
