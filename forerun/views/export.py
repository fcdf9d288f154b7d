"""A log as JSON: readable, and exact enough to replay."""

import base64
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from forerun.errors import InvalidInput, NotFound
from forerun.storage.admin import queries
from forerun.storage.codec.blobs import blob_keys, revision_in
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.revisions import Revision
from forerun.storage.log.store import Store, get_blob, get_value
from forerun.storage.model import events as ev
from forerun.views.shapes import History, Json

FORMAT = 1
_VALUE_FIELDS = {"args", "value", "reason"}
_JSON_FIELDS = {"request", "schema"}
# The nonce is what makes tokens unguessable. The rest mean something only to the engine.
_HIDDEN_FIELDS = {"nonce", "data", "screen", "screened", "kept", "clock", "blame"}


def readable(event: msgspec.Struct) -> Json:
    """An event with its values as plain JSON, for people and pages. It needs none of the user's code."""
    fields = {name: getattr(event, name) for name in event.__struct_fields__ if name not in _HIDDEN_FIELDS}
    shown = {name: _show(event, name, value) for name, value in fields.items()}
    return {"type": type(event).__name__, **shown} if event.__struct_config__.tag else shown


def _show(owner: msgspec.Struct, name: str, value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return readable(value)
    if isinstance(value, list | tuple):
        return [_show(owner, name, each) for each in value]
    if isinstance(value, float) and value - value != 0:
        return None
    if not isinstance(value, bytes):
        return value
    if not value:
        return None
    if name in _JSON_FIELDS or type(owner).__name__ in ("Answer", "Answered"):
        return json.loads(value)
    if name in _VALUE_FIELDS:
        return plain_value(value)
    return value.hex()


def plain_value(data: bytes) -> Any:
    """A stored value as JSON data. One that is kept beside the log is only named."""
    return {"large_value": name_of(keys[0])} if (keys := _keys_in(data)) else to_json(data)


def _keys_in(data: bytes) -> list[str | Revision]:
    return [*blob_keys(data), *filter(None, [revision_in(data)])]


def name_of(key: str | Revision) -> str:
    """What an export calls a large value."""
    return key if isinstance(key, str) else key.digest.hex()


def export(store: Store, run_id: str) -> History:
    """`events` is for reading. `log` and `values` are the stored bytes, which a replay needs."""
    events = queries.history(store, run_id)
    keys = _keys(store, events)
    return {
        "format": FORMAT,
        "run_id": run_id,
        "events": [readable(event) for event in events],
        "log": base64.b64encode(ev.pack(events)).decode(),
        "values": {
            name_of(key): base64.b64encode(get_value(store, run_id, key)).decode()
            for key in sorted(keys, key=lambda key: (key, 0) if isinstance(key, str) else ("", key.number))
        },
    }


def large_value(store: Store, run_id: str, name: str) -> Any:
    """The value that `plain_value` gave that name, if it is this run's."""
    for key in _keys(store, queries.history(store, run_id)):
        if name_of(key) == name:
            return to_json(get_value(store, run_id, key))
    raise NotFound(f"the run {run_id!r} has no large value {name!r}")


def _keys(store: Store, events: list[ev.AnyEvent]) -> set[str | Revision]:
    """The keys of all that a log keeps beside itself."""
    keys = {key for event in events for key in large_values(event)}
    for backlog in (event for event in events if isinstance(event, ev.Backlog)):
        for first in (backlog.front, backlog.back):
            for key, page in ev.Page.read_list(partial(get_blob, store), first):
                keys.update([key], large_values([message for _, message in page.messages]))
    return keys


def large_values(item: object) -> list[str | Revision]:
    """The keys of the large values that an event refers to."""
    if not isinstance(item, msgspec.Struct):
        return [key for each in item for key in large_values(each)] if isinstance(item, list) else []
    keys: list[str | Revision] = []
    for name in item.__struct_fields__:
        value = getattr(item, name)
        if name in _VALUE_FIELDS and isinstance(value, bytes):
            keys += _keys_in(value)
        else:
            keys += large_values(value)
    return keys


def parse(exported: Mapping[str, Any]) -> tuple[list[ev.AnyEvent], dict[str, bytes]]:
    """The events and large values of what `export` gave."""
    if exported.get("format") != FORMAT:
        raise InvalidInput(f"this is no history of format {FORMAT}, as `forerun history --json` prints it")
    try:
        values = {key: base64.b64decode(text) for key, text in exported["values"].items()}
        return ev.unpack_events(base64.b64decode(exported["log"])), values
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise InvalidInput(f"the exported history is damaged: {error!r}") from None
