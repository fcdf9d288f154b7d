"""The health of routes, as their routers last saved it."""

from typing import Any

import msgspec

from forerun.storage.store import Store
from forerun.storage.transaction import Transaction


def save_route(store: Store, name: str, data: dict[str, Any]) -> None:
    state = msgspec.msgpack.encode(data)

    def work(tx: Transaction) -> None:
        tx.db.insert("routes", ("id", "state"), [(name, state)], ignore=True)
        tx.db.update("routes", ("state",), [(state, name)])

    store.transact(work)


def load_route(store: Store, name: str) -> dict[str, Any]:
    rows = store.query("SELECT state FROM routes WHERE id = ?", (name,))
    data: dict[str, Any] = msgspec.msgpack.decode(rows[0][0]) if rows else {"states": {}, "probes": {}}
    return data


def all_routes(store: Store) -> dict[str, dict[str, dict[str, Any]]]:
    """The fields of each key's health, by route."""
    rows = store.query("SELECT id, state FROM routes ORDER BY id")
    return {name: msgspec.msgpack.decode(state)["states"] for name, state in rows}
