"""A step call's digest, which can tell which argument has changed and doesn't hold any.

It is eight bytes for all the arguments, which decide whether two calls are the same. Then come the
number of positional arguments and two bytes for each of the first few. Format 1 had only the eight.
"""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from zlib import crc32

import msgspec

# A step's function may have this attribute, naming one keyword argument that a replay doesn't compare.
MAY_DIFFER = "_forerun_may_differ"
_OVERALL_BYTES = 8
_CHECKSUMMED = 16
_split = msgspec.msgpack.Decoder(tuple[list[msgspec.Raw], dict[str, msgspec.Raw]]).decode


def digest(data: bytes) -> bytes:
    """A short hash of some bytes."""
    return hashlib.blake2b(data, digest_size=_OVERALL_BYTES).digest()


def overall_hash(call_digest: bytes) -> bytes:
    """The part of a call's digest that covers all its arguments, and decides whether two calls match."""
    return call_digest[:_OVERALL_BYTES]


def digest_of_call(data: bytes) -> bytes:
    """`data` is the encoding of `[args, kwargs]`."""
    return digest(data) + argument_checksums(data)


def argument_checksums(data: bytes) -> bytes:
    """The part of a call's digest that follows the overall hash. It is read only if that differs."""
    try:
        args, kwargs = _split(data)
    except (ValueError, RecursionError):  # a reference to a large value, or a keyword that is no valid text
        return b""
    result = min(len(args), 255).to_bytes()
    for each in args[:_CHECKSUMMED]:
        result += (crc32(each) & 0xFFFF).to_bytes(2)
    if kwargs and len(args) < _CHECKSUMMED:
        for name, each in list(kwargs.items())[: _CHECKSUMMED - len(args)]:
            result += (crc32(each, crc32(name.encode())) & 0xFFFF).to_bytes(2)
    return result


def changed_arguments(logged: bytes, data: bytes, fn: Callable[..., Any] | None) -> str:
    """Names the arguments in `data` that the logged digest doesn't have. Empty if that can't be told."""
    made = digest_of_call(data)
    if min(len(logged), len(made)) <= _OVERALL_BYTES:
        return ""
    args, kwargs = _split(data)
    old, new = _checksums(logged), _checksums(made)
    old_count = logged[_OVERALL_BYTES]
    names = [*_positional_names(fn, len(args)), *kwargs]
    changed = [
        f"`{name}`"
        for index, (name, checksum) in enumerate(zip(names, new, strict=False))
        if checksum not in (old[:old_count][index : index + 1] if index < len(args) else old[old_count:])
    ]
    parts = [f"{', '.join(changed)} {'differs' if len(changed) == 1 else 'differ'}"] if changed else []
    if len(old) != len(new):
        parts.append(f"the log has {len(old)} and the code passes {len(new)}")
    return "; ".join(parts)


def differs_harmlessly(logged: bytes, data: bytes, fn: Callable[..., Any]) -> bool:
    """Whether the argument that may differ is the only one that does."""
    name = getattr(fn, MAY_DIFFER, None)
    return name is not None and changed_arguments(logged, data, fn) == f"`{name}` differs"


def _checksums(call_digest: bytes) -> list[bytes]:
    return [call_digest[at : at + 2] for at in range(_OVERALL_BYTES + 1, len(call_digest), 2)]


def _positional_names(fn: Callable[..., Any] | None, count: int) -> list[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # It has no signature.
        parameters = inspect.signature(fn).parameters.values() if fn else ()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*names[:count], *(f"args[{index}]" for index in range(len(names), count))]
