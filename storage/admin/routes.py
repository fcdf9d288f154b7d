"""The health of routes, as their routers last saved it."""

from typing import Any

import msgspec

from forerun.storage.db.checksums import read_sealed, seal
from forerun.storage.db.transaction import Transaction
from forerun.storage.log.store import Store

_decode = msgspec.msgpack.Decoder(dict[str, Any]).decode


def save_route(store: Store, name: str, data: dict[str, Any]) -> None:
    """Replaces the route's saved health."""
    state = seal(msgspec.msgpack.encode(data))

    def work(tx: Transaction) -> None:
        tx.db.insert("routes", ("id", "state"), [(name, state)], ignore=True)
        tx.db.update("routes", ("state",), [(state, name)])

    store.transact(work)


def load_route(store: Store, name: str) -> dict[str, Any]:
    """The route's saved health, which is empty if there is none."""
    rows = store.query("SELECT state FROM routes WHERE id = ?", (name,))
    return _health(rows[0][0] if rows else b"")


def all_routes(store: Store) -> dict[str, dict[str, dict[str, Any]]]:
    """The fields of each key's health, by route."""
    rows = store.query("SELECT id, state FROM routes ORDER BY id")
    return {name: _health(state)["states"] for name, state in rows}


def _health(state: bytes) -> dict[str, Any]:
    """A route whose row is damaged starts afresh, and soon learns its candidates' health again."""
    return read_sealed(_decode, state) or {"states": {}, "probes": {}}
