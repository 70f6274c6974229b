"""Reduces the start-up time of a command that loads a model."""

import atexit
import gc
import sys
from importlib import import_module


def import_without_collection(module_name: str) -> None:
    """Import `module_name` with the garbage collector off, and exclude all live objects from later collections.

    The objects that torch and transformers create at import are permanent, and scanning them takes seconds.
    """
    if module_name in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import_module(module_name)
        gc.freeze()
        atexit.register(gc.unfreeze)  # otherwise Triton reports its frozen objects as leaks at exit
    finally:
        gc.enable()
