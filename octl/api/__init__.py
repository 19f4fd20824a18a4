"""`solve` with its defaults, and `save` and `load`."""
