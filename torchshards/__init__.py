"""A fast, exactly resumable data loader for pre-training with PyTorch.

The names in `__all__` are the public interface; the modules they come from are not.
"""

import lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the public names. Each is imported on first use, because torch takes seconds
# to import and most commands need no tensors.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
