"""The parts of peers.py. Each loader under test is one module in `loaders`."""
