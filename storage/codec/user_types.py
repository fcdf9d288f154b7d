"""Models, dataclasses, NamedTuples and enums. They are rebuilt from their state: no validator runs twice.

An attrs class is stored as a dataclass is.
"""

import dataclasses
import sys
from collections.abc import Callable
from enum import Enum
from functools import cached_property, lru_cache, partial, reduce
from operator import or_
from types import MemberDescriptorType, NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from msgpack import ExtType

from forerun.errors import UnreadableValue, UnstorableValue
from forerun.storage.codec.classes import ADDED_FIELDS, find, locate
from forerun.storage.codec.tags import Dump, Load, Parts, Record, Shape, Tag, read_shape

_set = object.__setattr__
_CACHED_HASH = "_attrs_cached_hash"
_SPECIAL_FORMS: dict[str, Any] = {"Any": Any, "None": NoneType, "...": ...}


def tag_of(cls: type) -> Tag | None:
    """Which of the four kinds the class is, if any."""
    pydantic = sys.modules.get("pydantic.main")
    if hasattr(cls, "__pydantic_fields__") and pydantic and issubclass(cls, pydantic.BaseModel):
        return Tag.MODEL
    if issubclass(cls, Enum):
        return Tag.ENUM
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Tag.NAMED_TUPLE
    # A dataclass that extends list, say, has contents that its fields don't cover.
    if (dataclasses.is_dataclass(cls) or _is_attrs(cls)) and native_base(cls) is object:
        return Tag.DATACLASS
    return None


def native_base(cls: Any) -> Any:
    """The nearest ancestor whose `__new__` is written in C, and so runs none of the user's code."""
    while not isinstance(vars(cls).get("__new__"), type(object.__new__)):
        cls = cls.__base__
    return cls


def slots(cls: type) -> dict[str, MemberDescriptorType]:
    """The descriptors of the `__slots__` of the class and its bases, by name."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    }


def dump_for(cls: Any, encode: Callable[[Any], bytes]) -> Dump | None:
    """How to store an instance of the class, if it is one of these kinds. `encode` tries an enum's value."""
    match tag_of(cls):
        case Tag.MODEL:
            return _dump_model
        case Tag.DATACLASS if added := ADDED_FIELDS.get(locate(cls)):
            return partial(_dump_without_unset, added)
        case Tag.DATACLASS:
            return partial(_dump_dataclass, _state_slots(cls))
        case Tag.NAMED_TUPLE:
            head = Shape(*locate(cls), cls._fields).head(Tag.NAMED_TUPLE)
            return lambda value: (head, tuple.__getitem__(value, slice(None)))
        case Tag.ENUM:
            return partial(_dump_enum, encode, Shape(*locate(cls), ("name", "value")).head(Tag.ENUM))
    return None


def state_names(cls: type) -> tuple[str, ...]:
    """The attributes that `dump_for` reads of a model, a dataclass or an enum. Empty for other classes."""
    match tag_of(cls):
        case Tag.MODEL:
            return "__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"
        case Tag.DATACLASS:
            return *(["__dict__"] if cls.__dictoffset__ else []), *{*_fields(cls), *_state_slots(cls)}
        case Tag.ENUM:
            return "_name_", "_value_"
    return ()


def _dump_enum(encode: Callable[[Any], bytes], head: ExtType, member: Enum) -> tuple[ExtType, Parts]:
    value = member._value_
    if type(value) not in (str, int):
        try:
            encode(value)
        except UnstorableValue:
            value = None  # The name is enough to find the member.
    return head, [member._name_, value]


def _dump_model(model: Any) -> tuple[ExtType, Parts]:
    state, extra, private = model.__dict__, model.__pydantic_extra__ or (), model.__pydantic_private__ or ()
    cls: Any = type(model)
    given = frozenset(model.__pydantic_fields_set__)
    head, fields = _model_head(cls, tuple(state), given, tuple(extra), tuple(private))
    parts = [*state.values()] if fields is None else [state[name] for name in fields]
    if extra:
        parts += extra.values()
    if private:
        parts += private.values()
    return head, parts


@lru_cache(maxsize=4096)
def _model_head(
    cls: Any, keys: tuple[str, ...], given: frozenset[str], extra: tuple[str, ...], private: tuple[str, ...]
) -> tuple[ExtType, tuple[str, ...] | None]:
    """The head, and the keys of `__dict__` to store, unless that is all of them as they stand."""
    if any(type(name) is not str for name in extra):
        raise UnstorableValue(f"Can't store a {cls.__qualname__} with an extra field not named by a str.")
    declared = cls.__pydantic_fields__
    fields = tuple(name for name in declared if name in keys)
    generic = cls.__pydantic_generic_metadata__
    try:
        arguments = tuple(map(_dump_annotation, generic["args"]))
    except UnstorableValue:
        arguments = ()  # Pydantic counts Box(...) equal to Box[T](...).
    aliases = ((name, declared[name].validation_alias) for name in fields)
    unset = [name for name in (*declared, *extra) if name not in given or name not in fields + extra]
    shape = Shape(
        *locate(generic["origin"] or cls),
        fields,
        extra,
        private,
        unset=(*unset, *(name for name in cls.__private_attributes__ if name not in private)),
        aliases=tuple((name, alias) for name, alias in aliases if isinstance(alias, str)),
        root=cls.__pydantic_root_model__,
        arguments=arguments,
    )
    return shape.head(Tag.MODEL), None if fields == keys else fields


def _dump_annotation(annotation: Any) -> list[Any]:
    for name, form in _SPECIAL_FORMS.items():
        if form is (NoneType if annotation is None else annotation):
            return ["", name]
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal and all(type(choice) in (str, int, bool, NoneType) for choice in arguments):
        return ["", "Literal", *arguments]
    if origin in (Union, UnionType):
        return ["", "Union" if origin is Union else "|", *map(_dump_annotation, arguments)]
    if not isinstance(origin, type):
        raise UnstorableValue(f"Can't store the annotation {annotation!r}.")
    if (generic := getattr(origin, "__pydantic_generic_metadata__", None)) and generic["origin"]:
        origin, arguments = generic["origin"], generic["args"]
    return [*locate(origin), *map(_dump_annotation, arguments)]


def _load_annotation(stored: list[Any], importing: bool) -> Any:
    module, name, *arguments = stored
    if (module, name) == ("", "Literal"):
        return Literal[tuple(arguments)]
    if (module, name) == ("", "|"):
        return reduce(or_, (_load_annotation(one, importing) for one in arguments))
    forms = {**_SPECIAL_FORMS, "Union": Union}
    origin: Any = find(module, name, importing) if module else forms[name]
    if origin is None:
        raise LookupError(name)
    return origin[tuple(_load_annotation(one, importing) for one in arguments)] if arguments else origin


class _Field(NamedTuple):
    """What a dataclass's and an attrs class's fields have in common."""

    init: bool
    default: Callable[[Any], Any] | None  # It is given the object, whose earlier fields are set.


def _is_attrs(cls: type) -> bool:
    return hasattr(cls, "__attrs_attrs__") and not dataclasses.is_dataclass(cls)


def _fields(cls: Any) -> dict[str, _Field]:
    if _is_attrs(cls):
        return {each.name: _Field(each.init, _attrs_default(each.default)) for each in cls.__attrs_attrs__}
    return {each.name: _Field(each.init, _dataclass_default(each)) for each in dataclasses.fields(cls)}


def _dataclass_default(field: Any) -> Callable[[Any], Any] | None:
    if field.default_factory is not dataclasses.MISSING:
        return lambda _: field.default_factory()
    return None if field.default is dataclasses.MISSING else lambda _: field.default


def _attrs_default(default: Any) -> Callable[[Any], Any] | None:
    attr = sys.modules["attr"]
    if isinstance(default, attr.Factory):
        return default.factory if default.takes_self else lambda _: default.factory()
    return None if default is attr.NOTHING else lambda _: default


def _state_slots(cls: Any) -> dict[str, MemberDescriptorType]:
    """The other slots of an attrs class are cached properties, which reading them would compute."""
    kept = {*_fields(cls), _CACHED_HASH}
    return {name: slot for name, slot in slots(cls).items() if name in kept or not _is_attrs(cls)}


def _dump_dataclass(members: dict[str, MemberDescriptorType], value: Any) -> tuple[ExtType, Parts]:
    state = getattr(value, "__dict__", {})
    if members:
        state = state | {name: getattr(value, name) for name in members if hasattr(value, name)}
    if _CACHED_HASH in state:  # A hash differs between processes.
        state = state | {_CACHED_HASH: None}
    cls: Any = type(value)
    head, names = _dataclass_head(cls, tuple(state))
    return head, [state[name] if name in state else getattr(value, name) for name in names]


def _dump_without_unset(added: tuple[str, ...], value: Any) -> tuple[ExtType, Parts]:
    cls = type(value)
    names = tuple(name for name in _fields(cls) if name not in added or getattr(value, name) is not None)
    return Shape(*locate(cls), names).head(Tag.DATACLASS), [getattr(value, name) for name in names]


@lru_cache(maxsize=4096)
def _dataclass_head(cls: Any, keys: tuple[str, ...]) -> tuple[ExtType, tuple[str, ...]]:
    fields = tuple(
        name for name in _fields(cls) if name in keys or (hasattr(cls, name) and name not in slots(cls))
    )
    # What __post_init__ added must be kept, since it won't run again.
    private = tuple(
        name
        for name in keys
        if name not in fields
        and not name.startswith("__")
        and not isinstance(getattr(cls, name, None), cached_property)
    )
    return Shape(*locate(cls), fields, private=private).head(Tag.DATACLASS), fields + private


def load_for(code: int, data: bytes, importing: bool) -> Load:
    """What builds the objects that have this head: their class if it is here and fits, or else Record."""
    shape = read_shape(data)
    cls: Any = find(shape.module, shape.name, importing)
    if cls is not None:
        try:
            return _load_into(cls, code, data, importing)
        except UnreadableValue:
            if importing:
                raise
    return partial(Record, ExtType(code, data))


@lru_cache(maxsize=4096)
def _load_into(cls: Any, code: int, data: bytes, importing: bool) -> Load:
    shape = read_shape(data)
    if tag_of(cls) != code:
        raise UnreadableValue(f"{shape.module}.{shape.name} was stored as a {Tag(code).name.lower()}.")
    if code == Tag.ENUM:
        return partial(_load_enum, cls, ExtType(code, data), importing)
    if code == Tag.NAMED_TUPLE:
        return _named_tuple_load(cls, shape)
    if code == Tag.DATACLASS:
        return _dataclass_load(cls, shape)
    if shape.arguments:
        try:
            cls = cls[tuple(_load_annotation(one, importing) for one in shape.arguments)]
        except (LookupError, TypeError) as error:
            raise UnreadableValue(f"Can't give {shape.name} its type arguments: {error!r}") from error
    return _model_load(cls, shape)


def _added_fields(shape: Shape, required: dict[str, bool]) -> list[str]:
    """The fields that the class has gained since the value was stored. Each needs a default."""
    added = [name for name in required if name not in shape.fields]
    if lacking := [name for name in added if required[name]]:
        raise UnreadableValue(f"The stored {shape.module}.{shape.name} has no field {lacking[0]!r}.")
    return added


def _load_enum(cls: Any, head: ExtType, importing: bool, parts: Parts) -> Any:
    name, value = parts
    if name in cls.__members__:
        return cls[name]
    try:
        return cls(value)
    except ValueError as error:
        if importing:
            raise UnreadableValue(f"{cls.__qualname__} no longer has the member {name}.") from error
        return Record(head, parts)


def _named_tuple_load(cls: Any, shape: Shape) -> Load:
    if shape.fields == cls._fields:
        return partial(tuple.__new__, cls)
    _added_fields(shape, {name: name not in cls._field_defaults for name in cls._fields})

    def load(parts: Parts) -> Any:
        state = cls._field_defaults | dict(zip(shape.fields, parts, strict=True))
        return tuple.__new__(cls, [state[name] for name in cls._fields])

    return load


def _dataclass_load(cls: Any, shape: Shape) -> Load:
    fields = _fields(cls)
    required = {name: field.init and not field.default for name, field in fields.items()}
    added = [(name, default) for name in _added_fields(shape, required) if (default := fields[name].default)]
    names, members = shape.fields + shape.private, slots(cls)

    def fill(value: Any, state: dict[str, Any]) -> None:
        for name, member in members.items():
            if name in state:
                member.__set__(value, state.pop(name))
        if state and hasattr(value, "__dict__"):
            value.__dict__.update(state)

    def load(parts: Parts) -> Any:
        value = object.__new__(cls)
        fill(value, dict(zip(names, parts, strict=True)))
        for name, default in added:
            fill(value, {name: default(value)})
        return value

    return load


def _private_default(name: str, attribute: Any, state: dict[str, Any]) -> dict[str, Any]:
    from pydantic_core import PydanticUndefined

    if factory := attribute.default_factory:
        takes_state = getattr(attribute, "default_factory_takes_validated_data", False)
        return {name: factory(state) if takes_state else factory()}
    return {} if attribute.default is PydanticUndefined else {name: attribute.get_default()}


def _model_load(cls: Any, shape: Shape) -> Load:
    declared, fields = cls.__pydantic_fields__, shape.fields
    # model_construct can leave out even a required field. Such a one is listed as unset.
    added = _added_fields(shape, {n: f.is_required() for n, f in declared.items() if n not in shape.unset})
    removed = [name for name in fields if name not in declared]
    given = set(fields + shape.extra).difference(shape.unset, removed)
    extra_at, private_at = len(fields), len(fields) + len(shape.extra)
    has_extra = bool(shape.extra) or cls.model_config.get("extra") == "allow"
    has_private = bool(shape.private or cls.__private_attributes__)
    added_private = [name for name in cls.__private_attributes__ if name not in shape.private + shape.unset]
    root = shape.root  # A RootModel has None for its extra and private state on the class.

    def load(parts: Parts) -> Any:
        model = object.__new__(cls)
        state = dict(zip(fields, parts))  # noqa: B905 (a keyword takes zip off its fast path)
        for name in removed:
            del state[name]
        for name in added:
            state[name] = declared[name].get_default(call_default_factory=True, validated_data=state)
        _set(model, "__dict__", state)
        _set(model, "__pydantic_fields_set__", given.copy())
        if not root:
            extra = dict(zip(shape.extra, parts[extra_at:private_at], strict=True)) if has_extra else None
            _set(model, "__pydantic_extra__", extra)
        if has_private:
            private = dict(zip(shape.private, parts[private_at:], strict=True))
            for name in added_private:
                private |= _private_default(name, cls.__private_attributes__[name], state | private)
            _set(model, "__pydantic_private__", private)
        elif not root:
            _set(model, "__pydantic_private__", None)
        return model

    return load
