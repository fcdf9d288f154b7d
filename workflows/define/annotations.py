"""Checks values against annotations, through pydantic."""

import inspect
import typing
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from forerun.errors import DefinitionError, InvalidArguments, InvalidInput
from forerun.storage.codec.values import check_size

_FAULTS_SHOWN = 20


def check_type(annotation: Any, rule: str) -> None:
    """Refuses a value in the place of a type. Pydantic would let most of them accept anything."""
    if isinstance(annotation, str | int | float | dict | list | tuple | set):
        raise InvalidInput(f"{rule}: got {annotation!r}")


def adapter(annotation: Any) -> Any:
    """Pydantic's `TypeAdapter` for an annotation, from a cache."""
    try:
        hash(annotation)
    except TypeError:
        return _adapter.__wrapped__(annotation, "")
    # Unions and literals are equal in any order, but their schemas, and so their fingerprints, are not.
    return _adapter(annotation, "" if isinstance(annotation, type) else repr(annotation))


@lru_cache(maxsize=1024, typed=True)
def _adapter(annotation: Any, spelling: str) -> Any:
    from pydantic import ConfigDict, PydanticUserError, TypeAdapter
    from pydantic_core import SchemaError

    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    except SchemaError as error:  # such as a pattern that it can't run
        raise DefinitionError(f"pydantic can't check {annotation!r}: {error}") from None
    except PydanticUserError as error:
        if error.code != "type-adapter-config-unused":
            raise DefinitionError(f"{annotation!r} is no type that pydantic knows: {error.message}") from None
    return TypeAdapter(annotation)  # it has a configuration of its own


def explain(error: Exception) -> str:
    """One line for a failed validation."""
    if not hasattr(error, "errors"):
        return f"{type(error).__name__}: {error}"
    found = error.errors(include_url=False, include_input=False)[:_FAULTS_SHOWN]
    return "; ".join(f"{'.'.join(map(str, each['loc'])) or 'the value'}: {each['msg']}" for each in found)


@lru_cache(maxsize=1024)
def json_schema(checker: Any) -> Any:
    """The JSON Schema of an adapter's type, or None if it has none."""
    from pydantic import PydanticUserError

    try:
        return checker.json_schema()
    except PydanticUserError:
        return None


class Parameters:
    """Checks a call against a function's signature and annotations."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.name = fn.__qualname__
        self.signature = inspect.signature(fn)
        self.types = _parameter_types(fn, self.signature)
        kinds = [parameter.kind for parameter in self.signature.parameters.values()]
        positional = all(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        self._names = list(self.signature.parameters) if positional else None
        self._checkers = {
            name: adapter(kind).validator for name, kind in self.types.items() if kind is not Any
        }

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Returns `[args, kwargs]`, spelled the same however the caller spelled them."""
        if not kwargs and self._names is not None and len(args) == len(self._names):
            return [list(map(self._check_one, self._names, args)), {}]
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArguments(f"{self.name}{self.signature}: {error}") from None
        for name, value in bound.arguments.items():
            bound.arguments[name] = self._check_one(name, value)
        return [list(bound.args), bound.kwargs]

    def _check_one(self, name: str, value: Any) -> Any:
        if (checker := self._checkers.get(name)) is None:
            return value
        check_size(value)
        try:
            checked = checker.validate_python(value)
            # For `Iterable[...]` pydantic makes a lazy iterator, which can't be stored.
            return list(checked) if type(checked).__name__ == "ValidatorIterator" else checked
        except ValueError as error:
            raise InvalidArguments(f"{self.name}: wrong argument {name!r}: {explain(error)}") from None


def _parameter_types(fn: Callable[..., Any], signature: inspect.Signature) -> dict[str, Any]:
    types = {}
    for name, parameter in signature.parameters.items():
        kind: Any = resolve_annotation(parameter.annotation, inspect.unwrap(fn).__globals__)
        if parameter.kind is parameter.VAR_POSITIONAL:
            kind = tuple[kind, ...]
        elif parameter.kind is parameter.VAR_KEYWORD:
            kind = dict[str, kind]
        types[name] = kind
    return types


def resolve_annotation(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluates an annotation that may be a string. One that is missing or unknown gives `Any`."""

    def holder() -> None: ...

    holder.__annotations__ = {} if annotation is inspect.Parameter.empty else {"value": annotation}
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True).get("value", Any)
    except NameError:  # imported for the type checker only
        return Any
