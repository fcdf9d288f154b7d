"""Checks that a library still has the private parts which an integration relies on.

Most of them would go missing in silence: an override that nothing reads, or a lookup with a default.
"""

import inspect
from importlib import import_module
from importlib.metadata import version


def require(distribution: str, *parts: str) -> None:
    """Each part is `module:name.attribute`, and for a function may end in its parameters, as `(a, b)`."""
    if missing := [part for part in parts if not _exists(part)]:
        raise ImportError(
            f"Forerun doesn't work with {distribution} {version(distribution)}, which lacks "
            f"{' and '.join(missing)}. Install an earlier release of it, or a later one of Forerun"
        )


def _exists(part: str) -> bool:
    place, _, parameters = part.removesuffix(")").partition("(")
    module, _, path = place.partition(":")
    *owners, name = path.split(".")
    try:
        owner: object = import_module(module)
        for each in owners:
            owner = getattr(owner, each)
        if parameters:
            return ", ".join(inspect.signature(getattr(owner, name)).parameters) == parameters
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, name):
        return True
    # An instance's attribute is known by the constructor that sets it.
    code = getattr(inspect.unwrap(inspect.getattr_static(owner, "__init__")), "__code__", None)
    return code is not None and name in code.co_names
