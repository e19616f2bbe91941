"""The parts of peers.py and cold_peers.py. Each loader under test is one module in `loaders`."""
