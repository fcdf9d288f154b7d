"""Fills the columns that format 3 gave to `runs`, from the state of each run that an older format stored."""

from msgspec import Struct
from msgspec.msgpack import Decoder

from forerun.storage.db.checksums import read_sealed
from forerun.storage.db.database import Database
from forerun.storage.db.keyring import Keyring, key_id

_ROWS_A_QUERY = 200  # Each may hold a result of 256 KiB.


class _Origin(Struct):
    workflow: str
    created_at: float


def fill_origins(db: Database, keyring: Keyring | None) -> None:
    """A damaged row gets no module, and the time of the run before it."""
    sql = "SELECT number, id, name, state FROM runs WHERE number > ? ORDER BY number LIMIT ?"
    decode, after, origin = Decoder(_Origin).decode, 0, _Origin("", 0.0)
    while rows := db.query(sql, (after, _ROWS_A_QUERY)):
        after, filled = rows[-1][0], []
        for _, id, name, state in rows:
            if keyring and isinstance(state, bytes) and key_id(state):
                state = keyring.decrypt(state)
            origin = read_sealed(decode, state) or _Origin(f":{name}", origin.created_at)
            filled.append((origin.workflow, origin.created_at, id))
        db.update("runs", ("workflow", "created_at"), filled)
