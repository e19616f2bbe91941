"""Time series in Arrow files, a series a row."""
