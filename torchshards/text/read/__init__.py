"""From files and iterables to documents."""
