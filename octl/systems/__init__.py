"""Ready systems, models from energies and from URDF files, and animation."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
