"""Has the database pass a hint from one log to another, as soon as it has committed what the hint tells of.

A hint that waits for its commit's answer and then takes a Ray call crosses the network three times, and a
relayed one twice. The Ray call is still made, so a relayed hint may be lost, late or never sent.

Any role of the database can use a channel whose name it learns. So hints are encrypted, with a key that
their receiver has made up and that travels only by Ray.
"""

import base64
import secrets
from functools import lru_cache

import msgspec

from forerun.storage.db.database import Database
from forerun.storage.db.keyring import Keyring
from forerun.storage.db.keys import Keys
from forerun.storage.model.events import pack
from forerun.storage.model.messages import Look, Offer

PEER = "relay"  # A log gets relayed hints as letters from a peer of this name.
MOST_NODES = 16  # PostgreSQL wakes every listener's process at each notification.
_HINT_BYTES = 5800  # Encrypted and as text, that is within the 8,000 bytes of a notification.
_unpack = msgspec.msgpack.Decoder(Offer | Look).decode


def new_key() -> bytes:
    return secrets.token_bytes(32)


def channel_of(key: bytes) -> str:
    return f"forerun_{_keyring(key).ids[0].hex()}"


def send(db: Database, key: bytes, hint: Offer | Look) -> None:
    """Sends the hint to the log with that key if the open transaction commits, unless it is too large."""
    if len(data := pack(hint)) <= _HINT_BYTES:
        db.notify(channel_of(key), base64.b64encode(_keyring(key).encrypt(data)).decode())


def read(key: bytes, payload: bytes) -> Offer | Look | None:
    """None for what was not sent with this key."""
    try:
        data = _keyring(key).decrypt(base64.b64decode(payload))
    except ValueError:
        return None
    hint: Offer | Look | None = None if data is None else _unpack(data)
    return hint


@lru_cache(2 * MOST_NODES)
def _keyring(key: bytes) -> Keyring:
    keyring = Keyring(Keys((key,)), b"relay")
    keyring.write_with(keyring.ids[0])
    return keyring
