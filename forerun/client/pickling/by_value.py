"""Pickles for processes that can't import the user's modules."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from forerun.workflows.code import sources

lock = threading.RLock()  # Cloudpickle has one list of by-value modules for the whole process.


@contextmanager
def users_code_by_value() -> Iterator[None]:
    """Meanwhile, Ray's cloudpickle carries the user's classes and functions whole."""
    from ray.cloudpickle import cloudpickle

    registry: Any = cloudpickle
    with lock:
        names = {name for name in list(sys.modules) if sources.is_users(name, sources.namespace_of(name))}
        modules = {sys.modules[name] for name in names if sys.modules[name].__name__ == name}
        modules -= {sys.modules.get(name) for name in registry.list_registry_pickle_by_value()}
        for module in modules:
            registry.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in modules:
                registry.unregister_pickle_by_value(module)
