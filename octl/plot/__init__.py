"""Arrays in, axes out. Matplotlib is imported on first use."""
