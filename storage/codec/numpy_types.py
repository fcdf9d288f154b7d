"""NumPy arrays and scalars. Imported only once such a value is met."""

from functools import lru_cache
from typing import Any

import numpy as np
from msgpack import ExtType
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from forerun.checks import VALUE_BYTES, value_too_large
from forerun.errors import UnstorableValue
from forerun.storage.codec.tags import Buffer, Dump, Parts, Tag

_X87_BYTES = 10
_X87 = np.finfo(np.longdouble).nmant == 63


def dump_for(cls: type) -> Dump | None:
    """How to store a NumPy array or scalar. None for NumPy's other classes."""
    # Subclasses such as masked arrays hold more than their elements.
    return _dump if cls is np.ndarray or issubclass(cls, np.generic) else None


def _dump(value: Any) -> tuple[ExtType, Parts]:
    if isinstance(value, np.str_ | np.bytes_):  # An array would drop their trailing NULs.
        return Tag.NUMPY_SCALAR.head, [
            None,
            [],
            str.__str__(value) if isinstance(value, str) else bytes(memoryview(value)),
        ]
    array = np.asarray(value)
    if array.dtype.kind == "O":
        if array.size > VALUE_BYTES:  # A broadcast view takes no memory until it is listed.
            raise value_too_large(array.size, "at least ")
        return Tag.OBJECT_ARRAY.head, [array.ndim, *array.shape, *array.flat]
    if array.dtype.hasobject or array.dtype.isbuiltin == 2:
        raise UnstorableValue(f"Can't store a numpy.ndarray of dtype {array.dtype}.")
    if array.nbytes > VALUE_BYTES:  # before a view, perhaps of a file, is gathered into memory
        raise value_too_large(array.nbytes, "at least ")
    tag = Tag.ARRAY if value is array else Tag.NUMPY_SCALAR
    data = Buffer(_without_stray_bytes(array)) if array.nbytes else b""
    return tag.head, [dtype_to_descr(array.dtype), list(array.shape), data]


def _bytes_of(array: Any) -> Any:
    return array.ravel().view(np.uint8)


def _without_stray_bytes(array: Any) -> Any:
    """Padding holds whatever was in memory, which would make a replayed step's arguments differ."""
    raw = _bytes_of(array)
    if array.dtype.names is None and array.dtype.char not in "gG":
        return raw
    mask = _mask(array.dtype)
    return raw if mask.all() else (raw.reshape(-1, mask.size) & mask).ravel()


@lru_cache(maxsize=64)
def _mask(dtype: Any) -> Any:
    """For each byte of an element, 255 if it is part of the value and 0 if it is padding."""
    mask = np.zeros(dtype.itemsize, np.uint8)
    if dtype.names is not None:
        for field, offset, *_ in dtype.fields.values():
            mask[offset : offset + field.itemsize] = _mask(field)
    elif dtype.subdtype:
        mask = np.resize(_mask(dtype.base), dtype.itemsize)
    elif dtype.char in "gG" and _X87:
        numbers = mask.reshape(-1, np.dtype(np.longdouble).itemsize)
        (numbers if dtype.isnative else numbers[:, ::-1])[:, :_X87_BYTES] = 255
    else:
        mask[:] = 255
    return mask


def load(code: int, parts: Parts) -> Any:
    """Builds an array or a scalar from its stored parts."""
    if code == Tag.OBJECT_ARRAY:
        start = parts[0] + 1
        return np.fromiter(parts[start:], object, len(parts) - start).reshape(parts[1:start])
    description, shape, data = parts
    if description is None:
        return np.str_(data) if isinstance(data, str) else np.bytes_(data)
    dtype = descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of raw bytes can't hold objects")
    array = np.ndarray(shape, dtype)  # NumPy asks for huge pages, which a bytearray doesn't get.
    if array.nbytes:
        _bytes_of(array).data[:] = data
    return array if code == Tag.ARRAY else array[()]
