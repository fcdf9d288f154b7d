"""Names classes in a way that another process can follow."""

import sys
from importlib import import_module
from pathlib import PurePath
from typing import Any

from forerun.storage.errors import UnreadableValue


def module_name(name: str) -> str:
    """The name under which a run actor imports the module that this process calls `name`."""
    if name != "__main__":
        return name
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    file = getattr(main, "__file__", None)
    return PurePath(file).stem if file else name


def find(module: str, qualname: str, importing: bool) -> type | None:
    """The class with this name, or None if it isn't loaded.

    With `importing` its module is imported, and a class that is missing even then is an UnreadableValue.
    """
    if module == module_name("__main__") and (found := _inside(sys.modules["__main__"], qualname)):
        return found
    if not importing:
        return _inside(sys.modules.get(module), qualname)
    try:
        found = import_module(module)
        for part in qualname.split("."):
            found = getattr(found, part)
    except (Exception, SystemExit) as error:
        raise UnreadableValue(f"Can't import the class {module}.{qualname}: {error!r}") from error
    if not isinstance(found, type):
        raise UnreadableValue(f"{module}.{qualname} is no longer a class.")
    return found


def _inside(scope: Any, qualname: str) -> Any:
    # Reads the namespace itself, since a module's __getattr__ may import.
    for part in qualname.split("."):
        scope = getattr(scope, "__dict__", {}).get(part)
    return scope if isinstance(scope, type) else None
