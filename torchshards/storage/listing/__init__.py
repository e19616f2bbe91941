"""Which files of a folder or a glob are data."""
