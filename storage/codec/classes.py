"""Names classes in a way that another process can follow."""

import sys
from functools import lru_cache
from importlib import import_module
from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from msgpack import ExtType

from forerun.errors import UnreadableValue, UnstorableValue
from forerun.storage.codec.tags import Tag, read_shape, unpack

# Stored values and the digests of steps' arguments name a class by the module that it had in format 1.
STORED_MODULES = {
    "forerun.client.queues": "forerun.client.workflow",
    "forerun.errors": "forerun.storage.errors",
    "forerun.storage.admin.pruning": "forerun.storage.pruning",
    "forerun.views.steps": "forerun.client.steps",
    "forerun.workflows.define.retry": "forerun.workflows.retry",
    "forerun.workflows.define.steps": "forerun.workflows.steps",
    "forerun.workflows.holder.gate": "forerun.workflows.gate",
    "forerun.workflows.vm.suspension": "forerun.workflows.suspension",
}
# Fields that Forerun's own dataclasses have gained. A value leaves out those that are None, so that it is
# stored as it was before, and an old log that passes it on still replays.
ADDED_FIELDS = {
    ("forerun.client.workflow", "Queue"): ("per_key",),
    ("forerun.workflows.steps", "StepInfo"): ("checkpoint", "tick"),
}
_PRESENT_MODULES = {stored: present for present, stored in STORED_MODULES.items()}
_copy_names: WeakKeyDictionary[type, tuple[str, str]] = WeakKeyDictionary()
_copies: WeakValueDictionary[tuple[str, str], type] = WeakValueDictionary()


def adopt(cls: type, module: str) -> None:
    """Lets a class that came by value, as to a Ray task, stand for the one in that module."""
    _copy_names[cls] = name = module, cls.__qualname__
    _copies[name] = cls


def file_of(namespace: dict[str, Any]) -> str:
    """A module's file, or "". A script loses its `__file__` after its last line, though its threads go on."""
    path = namespace.get("__file__")
    if path is None and namespace.get("__name__") == "__main__":
        path = getattr(namespace.get("__loader__"), "path", None)
    return path if isinstance(path, str) else ""


def module_name(name: str) -> str:
    """The name under which a run actor imports the module that this process calls `name`."""
    if name != "__main__":
        return name
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    file = file_of(vars(main))
    return _stem(file) if file else name


def locate(cls: type) -> tuple[str, str]:
    """The module and qualified name that `find` needs for this class."""
    if name := _copy_names.get(cls):
        return name
    module, qualname = sys.modules.get(cls.__module__), cls.__qualname__
    if _inside(module, qualname) in cls.__mro__[1:]:
        # It shows its base's name, as Pydantic AI's HTTP errors do, but its module may hold it under another.
        qualname = next((name for name, each in list(vars(module).items()) if each is cls), qualname)
    if _inside(module, qualname) is not cls:
        raise UnstorableValue(
            f"Can't store a value of type {cls.__module__}.{cls.__qualname__}: that name doesn't lead to the "
            "class. Define it once, at the top level of a module."
        )
    return STORED_MODULES.get(cls.__module__) or module_name(cls.__module__), qualname


def find(module: str, qualname: str, importing: bool) -> type | None:
    """The class with this name, or None if it isn't loaded.

    With `importing` its module is imported, and a class that is missing even then is an UnreadableValue.
    """
    module = _PRESENT_MODULES.get(module, module)
    if module == module_name("__main__") and (found := _inside(sys.modules["__main__"], qualname)):
        return found
    if not importing:
        return _inside(sys.modules.get(module), qualname) or _copies.get((module, qualname))
    try:
        target: Any = import_module(module)
        for part in qualname.split("."):
            target = getattr(target, part)
    except (Exception, SystemExit) as error:
        raise UnreadableValue(f"Can't import the class {module}.{qualname}: {error!r}") from error
    if not isinstance(target, type):
        raise UnreadableValue(f"{module}.{qualname} is no longer a class.")
    return target


def classes_in(value: bytes) -> list[tuple[str, str]]:
    """The module and qualified name of each class that decoding this value would look for."""
    found: dict[tuple[str, str], None] = {}

    def note(parts: list[Any]) -> list[Any]:
        if parts and isinstance(head := parts[0], ExtType):
            if Tag.MODEL <= head.code <= Tag.ENUM or head.code == Tag.CUSTOM:
                shape = read_shape(head.data)
                found[shape.module, shape.name] = None
            elif head.code == Tag.EXCEPTION and (state := parts[3]):
                found[tuple(unpack(state, list_hook=note)["class"])] = None
        return parts

    unpack(value, list_hook=note)
    return list(found)


@lru_cache(maxsize=1)
def _stem(file: str) -> str:
    return PurePath(file).stem


def _inside(scope: Any, qualname: str) -> type | None:
    # Reads the namespace itself, since a module's __getattr__ may import.
    for part in qualname.split("."):
        scope = getattr(scope, "__dict__", {}).get(part)
    return scope if isinstance(scope, type) else None


def full_name(cls: type) -> str:
    """What messages call the class."""
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
