"""Arrow, pandas and polars values. A library's module here is imported only once a value of its is met."""

from importlib import import_module
from typing import Any

from msgpack import ExtType

from forerun.errors import UnreadableValue, UnstorableValue
from forerun.storage.codec.tags import Dump, Parts, Tag

_MODULES = {"pyarrow": "arrow_types", "pandas": "pandas_types", "polars": "polars_types"}


def _module(library: str) -> Any:
    return import_module(f"{__name__}.{_MODULES[library]}")


def dump_for(cls: type) -> Dump | None:
    """How to store an instance of the class, if it is one of these libraries' and is supported."""
    if (library := cls.__module__.partition(".")[0]) not in _MODULES:
        return None
    try:
        module = _module(library)
    except ImportError as error:
        raise UnstorableValue(f"Storing a {library} {cls.__name__} needs pyarrow: {error}") from error
    if (kind := module.kind_of(cls)) is None:
        return None

    def dump(value: Any) -> tuple[ExtType, Parts]:
        return Tag.TABLE.head, [library, kind, *module.dump(kind, value)]

    return dump


def load(parts: Parts) -> Any:
    """Builds the value from its library's name, its kind and that kind's own parts."""
    library, kind, *rest = parts
    try:
        return _module(library).load(kind, *rest)
    except ImportError as error:
        raise UnreadableValue(f"Can't read a stored {library} {kind}: {error}") from error


def as_plain(library: str, value: Any) -> Any:
    """A table as a list of dicts, a column as a list, and anything else as text."""
    return _module(library).as_plain(value)
