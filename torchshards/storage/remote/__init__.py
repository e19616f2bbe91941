"""Object storage and HTTP, behind paths that act like local ones."""
