"""`solve`, with its defaults."""
