"""Arrow's IPC format, written so that equal content gives equal bytes.

A replay compares a step's arguments by their bytes. Arrow's own writer copies memory as it lies: with its
chunk boundaries, whatever is hidden under a null, and the neighbours of a slice as padding.
"""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from forerun.checks import VALUE_BYTES, value_too_large
from forerun.storage.codec.tags import Buffer

_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_TEXTS = {pa.string(), pa.large_string(), pa.binary(), pa.large_binary()}


def write(table: Any) -> Buffer:
    """One IPC stream, which has the table as a single batch."""
    _check(table.nbytes)
    if table.num_columns:
        batch = pa.record_batch([_tidy(joined(each)) for each in table.columns], schema=table.schema)
    else:  # It may still have a number of rows.
        rows = pa.record_batch([pa.nulls(table.num_rows)], ["rows"])
        batch = rows.select([]).replace_schema_metadata(table.schema.metadata)
    # A first pass only counts, so that the buffer never has to grow.
    _write(counter := pa.MockOutputStream(), batch)
    _check(counter.size())
    buffer = pa.allocate_buffer(counter.size())
    _write(pa.FixedSizeBufferWriter(buffer), batch)
    return Buffer(memoryview(buffer).cast("B"))


def read(data: bytes) -> Any:
    """The table, which uses the memory of `data`."""
    return pa.ipc.open_stream(data).read_all()


def joined(column: Any) -> Any:
    """A chunked array as a plain one."""
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def _check(size: int) -> None:
    if size > VALUE_BYTES:
        raise value_too_large(size, "at least ")


def _write(sink: Any, batch: Any) -> None:
    # Without explicit options, environment variables choose the format.
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions()) as writer:
        writer.write_batch(batch)


def _tidy(array: Any) -> Any:
    """An equal array whose buffers hold nothing but its values."""
    kind, types = array.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, _tidy(array.storage))
    if types.is_null(kind):
        return array
    if types.is_dictionary(kind):
        indices, dictionary = _tidy(array.indices), _tidy(array.dictionary)
        return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=kind.ordered, safe=False)
    if types.is_struct(kind):  # `flatten` makes the fields of a null struct null too.
        return _with_children(array, [], [_tidy(field) for field in array.flatten()])
    if types.is_map(kind) or types.is_list(kind) or types.is_large_list(kind):
        array = _copied(array)
        return _with_children(array, [array.buffers()[1]], [_tidy(array.values[: array.offsets[-1].as_py()])])
    if types.is_fixed_size_list(kind):
        values = array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)
        if array.null_count:
            owners = pc.divide(pa.arange(0, len(values)), kind.list_size)
            values = _masked(values, array.is_valid().take(owners))
        return _with_children(array, [], [_tidy(values)])
    if types.is_nested(kind) or types.is_run_end_encoded(kind):  # These keep the layout that they have.
        return pa.concat_arrays([array])
    if kind in _VIEWS:
        return _tidy(array.cast(_VIEWS[kind])).cast(kind)
    if array.null_count or types.is_boolean(kind) or kind in _TEXTS or not len(array):
        return _copied(array)
    values = array.buffers()[1].slice(array.offset * kind.byte_width, len(array) * kind.byte_width)
    return pa.Array.from_buffers(kind, len(array), [None, values])


def _copied(array: Any) -> Any:
    """A copy with no offset, in which a null has no content."""
    return _masked(array, array.is_valid()) if array.null_count else pa.concat_arrays([array])


def _masked(array: Any, valid: Any) -> Any:
    """Taking by a null position leaves zeros, whatever lay there."""
    return array.take(pc.if_else(valid, pa.arange(0, len(array)), None))


def _validity(array: Any) -> Any:
    return pa.concat_arrays([array.is_valid()]).buffers()[1] if array.null_count else None


def _with_children(array: Any, offsets: list[Any], children: list[Any]) -> Any:
    return pa.Array.from_buffers(array.type, len(array), [_validity(array), *offsets], children=children)
