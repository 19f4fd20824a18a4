import warnings

# python-control 0.10.0 imports a module that NumPy 2 deprecates.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import control  # noqa: F401
