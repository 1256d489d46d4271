"""Units, text, compression and compiled loops, for every other module."""
