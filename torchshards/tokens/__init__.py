"""Token files, opened as a corpus and divided into rows."""
