"""The local folder that fetched data is kept in."""
