"""Takes an exception apart, and builds it again without calling its constructor."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from forerun.errors import StepError, UnreadableValue, UnstorableValue
from forerun.storage.codec import library_errors
from forerun.storage.codec.classes import find, locate
from forerun.storage.codec.user_types import native_base, slots

_MAX_REST = 224 * 1024  # the message and the state, with those of every cause and group member
_MAX_CHAIN = 8
_SMALLEST_MEMBER = 320
_CUT = " [...] "
_TEXT = "__forerun_text__"

# The exceptions being recorded, outermost first. An attribute can lead back to one by way of `encode`.
_open: ContextVar[tuple[int, ...]] = ContextVar("open_exceptions", default=())
# Wrappers often hold one exception as argument, attribute and cause, so the work would triple each level.
_done: ContextVar[dict[tuple[int, int], tuple[BaseException, list[Any]]]] = ContextVar("dumped_exceptions")


class Codec(NamedTuple):
    """The value codec. It is passed in because exceptions can hold values and values can hold exceptions."""

    encode: Callable[[Any], bytes]
    decode: Callable[[bytes, bool], Any]


def printable(text: str) -> str:
    """The text with NULs and lone surrogates spelled out, so that any store or terminal takes it."""
    return str.encode(text, errors="backslashreplace").decode().replace("\0", "\\x00")


def dump(codec: Codec, error: BaseException, room: int = _MAX_REST) -> list[Any]:
    """The exception's kind, message and state, in about `room` bytes."""
    if not _open.get():
        token = _done.set({})
        try:
            return _dump(codec, error, room)
        finally:
            _done.reset(token)
    done, key = _done.get(), (id(error), room)
    if key not in done:
        done[key] = error, _dump(codec, error, room)
    return done[key][1]


def _dump(codec: Codec, error: BaseException, room: int) -> list[Any]:
    kind = clip(type(error).__name__, 255)
    message = clip(safe_text(str, error), room // 7)
    data = b""
    outer = _open.get()
    if id(error) not in outer and len(outer) < _MAX_CHAIN:
        token = _open.set((*outer, id(error)))
        # The user's hooks may raise anything. What can't be built now is a StepError live and on replay.
        with suppress(BaseException):
            state = codec.encode(_state(error, _Room(codec, room - len(kind) - len(message.encode()) - 100)))
            if len(state) <= room and _build(codec, message, state, importing=False) is not None:
                data = state
        _open.reset(token)
    return [kind, message, data]


def load(codec: Codec, parts: list[Any], importing: bool) -> BaseException:
    """Builds the exception that `dump` took apart, or a `StepError` if its class can't be had."""
    kind, message, data = parts
    error = None
    try:
        error = _build(codec, message, data, importing) if data else None
    except Exception as cause:
        if importing:
            raise UnreadableValue(f"Can't rebuild a stored {kind}: {cause}") from cause
    return StepError(f"{kind}: {message}" if message else kind) if error is None else error


class _Room:
    """The bytes left for one exception's state."""

    def __init__(self, codec: Codec, left: int) -> None:
        self.codec = codec
        self.left = left

    def fits(self, value: Any) -> bool:
        """Takes room for the value, unless it is unstorable or would leave too little for the rest."""
        try:
            size = len(self.codec.encode(value))
        except Exception:
            return False
        if size > self.left * 3 // 4:
            return False
        self.left -= size
        return True

    def value_or_text(self, value: Any) -> Any:
        if self.fits(value):
            return value
        text = clip(safe_text(str, value), min(self.left // 4, 8192))
        self.left -= len(text.encode()) + 3
        return text

    def exception(self, error: BaseException, share: int) -> list[Any]:
        parts = dump(self.codec, error, share)
        self.left -= len(self.codec.encode(parts))
        return parts


def _state(error: BaseException, room: _Room) -> dict[str, Any]:
    error = library_errors.without_live_call(error)
    cls = _nearest_importable(type(error))
    state: dict[str, Any] = {"class": list(locate(cls))}
    if isinstance(error, BaseExceptionGroup):
        members = _some_members(error, room.left // 2 // _SMALLEST_MEMBER)
        share = room.left * 3 // 4 // len(members)
        state["group"] = [room.value_or_text(error.message), [room.exception(one, share) for one in members]]
    elif library_errors.is_validation_error(cls):
        spare = room.left // 4
        state["validation"] = library_errors.dump_validation(
            error, room.value_or_text, lambda: room.left > spare
        )
    else:
        state["args"] = [room.value_or_text(one) for one in _ARGS.__get__(error)[:256]]
    for name, value in _attributes(error).items():
        if (exchange := library_errors.dump_http(value)) and room.fits([name, exchange]):
            state.setdefault("http", {})[name] = exchange
        elif room.fits([name, value]):
            state.setdefault("attributes", {})[name] = value
    if error.__cause__ is not None and room.left > _SMALLEST_MEMBER:
        state["cause"] = room.exception(error.__cause__, room.left)
    return state


def _nearest_importable(cls: type) -> type:
    """The class itself, unless it was made at run time, as each of boto3's service errors is."""
    if _TEXT in vars(cls):
        return cls.__mro__[1]
    for base in cls.__mro__:
        if base is not cls and base in (Exception, BaseException):
            break  # These would say less than a StepError, which has the class's name in its text.
        if issubclass(base, BaseException):
            with suppress(UnstorableValue):
                locate(base)
                return base
    return cls


def _some_members(group: BaseExceptionGroup[BaseException], most: int) -> list[BaseException]:
    """All that there is room for. One of each type is kept first, so the same `except*` clauses run."""
    members = group.exceptions
    firsts = {type(member): index for index, member in reversed(list(enumerate(members)))}
    kept = list(dict.fromkeys([*firsts.values(), *range(len(members))]))[: max(most, 1)]
    return [members[index] for index in sorted(kept)]


_ARGS: Any = vars(BaseException)["args"]


def _attributes(error: BaseException) -> dict[str, Any]:
    found = {}
    for name, member in slots(type(error)).items():
        owner = member.__objclass__
        if owner is BaseExceptionGroup or (owner, name) == (AttributeError, "obj"):
            continue
        with suppress(AttributeError):
            value = member.__get__(error)
            # A built-in's unset member reads as None, and setting it to None would change the message.
            if value is not None or owner.__module__ != "builtins":
                found[name] = value
    return found | {name: value for name, value in vars(error).items() if name != _TEXT}


def _build(codec: Codec, message: str, data: bytes, importing: bool) -> BaseException | None:
    state = codec.decode(data, importing)
    module, name = state["class"]
    cls: Any = find(module, name, importing)
    if cls is None:
        return None
    if BaseException not in cls.__mro__:
        raise UnreadableValue(f"{module}.{name} is not an exception.")
    error = _instantiate(codec, cls, state, importing)
    text = safe_text(str, error)
    if text != message and not _is_clip_of(text, message):
        # Its __str__ needs something that was dropped. A subclass is caught by the same clauses.
        with suppress(TypeError):  # Some classes can't be subclassed.
            error = _instantiate(codec, _with_fixed_text(cls), state, importing)
            vars(error)[_TEXT] = message
    return error


def _instantiate(codec: Codec, cls: type, state: dict[str, Any], importing: bool) -> BaseException:
    error: BaseException
    if "group" in state:
        title, members = state["group"]
        error = native_base(cls).__new__(cls, title, [load(codec, member, importing) for member in members])
    elif "validation" in state:
        error = library_errors.load_validation(state["validation"])
    else:
        error = native_base(cls).__new__(cls)
        _ARGS.__set__(error, state["args"])
    attributes = dict(state.get("attributes", {}))
    for name, exchange in state.get("http", {}).items():
        attributes[name] = library_errors.load_http(exchange, importing)
    members = slots(cls)
    for name, value in attributes.items():
        if name in members:
            with suppress(AttributeError):  # read-only
                members[name].__set__(error, value)
        else:
            vars(error)[name] = value
    if "cause" in state:
        BaseException.__setattr__(error, "__cause__", load(codec, state["cause"], importing))
    return error


@lru_cache(maxsize=1024)
def _with_fixed_text(cls: type) -> type:
    def text(error: BaseException) -> str:
        return str(vars(error).get(_TEXT, ""))

    namespace = {
        _TEXT: "",
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__str__": text,
        "__repr__": lambda error: f"{cls.__name__}({text(error)!r})",
    }
    return type(cls.__name__, (cls,), namespace)


def safe_text(show: Callable[[Any], str], value: Any) -> str:
    """`show(value)` as printable text, even if the user's `__str__` raises."""
    try:
        return printable(show(value))
    except BaseException:
        return f"<unprintable {printable(type(value).__name__)}>"


def clip(text: str, most: int) -> str:
    """Keeps both ends: a traceback's last lines matter as much as its first."""
    data = printable(text).encode()
    if len(data) <= most:
        return data.decode()
    half = max((most - len(_CUT)) // 2, 1)
    return data[:half].decode(errors="ignore") + _CUT + data[-half:].decode(errors="ignore")


def _is_clip_of(text: str, clipped: str) -> bool:
    start, cut, end = clipped.partition(_CUT)
    return bool(cut) and len(text) > len(clipped) and text.startswith(start) and text.endswith(end)
