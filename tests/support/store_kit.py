"""Short ways to drive a store and its log, as holders and clients would."""

import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from forerun.storage.admin import queries
from forerun.storage.codec.values import encode
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Append, Ask, Claim, Hello
from forerun.storage.model.requests import Options, Send, Start

VALUE = encode(1)


def start(run_id, args=VALUE, attributes=None, wait=False, **options):
    return Start(run_id, "app:flow", "v1", args, Options(**options), attributes, wait)


def send(run_id="", token="", key="", value=VALUE):
    return Send(run_id, "inbox" if run_id else "", token, value, key)


def step(position="0"):
    return ev.StepCompleted(1.0, position, "work", zlib.crc32(position.encode()).to_bytes(4), 1, 1.0, VALUE)


def hook(token, claim="chosen"):
    return ev.HookOpened(1.0, "0", "inbox", token, b"", claim)


def done():
    return ev.Completed(1.0, VALUE)


def append(claim, *events, number=1, known=None, **more):
    effects = [event for event in events if isinstance(event, ev.Effect)]
    data = ev.pack(events) if events else b""
    return Append(claim.run_id, claim.epoch, number, known or claim.length, data, effects, **more)


def post(log, peer, *mail, sweep=False):
    """Commits this mail, and returns what the same peer gets back."""
    return log.commit([(peer, each) for each in mail], sweep).mail[peer]


def asks(requests):
    return [Ask(ticket, request) for ticket, request in zip(count(), requests)]


def claims(log, *starts, holder="holder"):
    """Starts the runs, and returns the claims that the holder gets for them."""
    if holder not in log.placement.seats:
        post(log, holder, Hello("v1", 100_000, {}))
    mail = log.commit([("client", ask) for ask in asks(starts)]).mail[holder]
    return [each for each in mail if isinstance(each, Claim)]


def logged(store, run_id, kind=ev.Event):
    return [event for event in queries.history(store, run_id) if isinstance(event, kind)]


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def bytes_on_disk(url):
    """A SQLite store's file and its WAL. Closing them in this process would drop SQLite's locks."""
    path = url.removeprefix("sqlite:///")
    return subprocess.run(["cat", path, f"{path}-wal"], capture_output=True).stdout
