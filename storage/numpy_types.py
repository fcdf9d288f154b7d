"""NumPy arrays and scalars. Imported only once such a value is met."""

from typing import Any

import numpy as np
from msgpack import ExtType
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from forerun.storage.errors import UnstorableValue
from forerun.storage.tags import Buffer, Dump, Parts, Tag


def dump_for(cls: type) -> Dump | None:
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
        return Tag.OBJECT_ARRAY.head, [array.ndim, *array.shape, *array.flat]
    if array.dtype.hasobject or array.dtype.isbuiltin == 2:
        raise UnstorableValue(f"Can't store a numpy.ndarray of dtype {array.dtype}.")
    tag = Tag.ARRAY if value is array else Tag.NUMPY_SCALAR
    data = Buffer(array.ravel().view(np.uint8)) if array.nbytes else b""
    return tag.head, [dtype_to_descr(array.dtype), list(array.shape), data]


def load(code: int, parts: Parts) -> Any:
    if code == Tag.OBJECT_ARRAY:
        start = parts[0] + 1
        return np.fromiter(parts[start:], object, len(parts) - start).reshape(parts[1:start])
    description, shape, data = parts
    if description is None:
        return np.str_(data) if isinstance(data, str) else np.bytes_(data)
    dtype = descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of raw bytes can't hold objects")
    array = np.ndarray(shape, dtype, bytearray(data))
    return array if code == Tag.ARRAY else array[()]
