"""Makes SIGTERM a graceful stop for a program whose engine ends with it."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakMethod

GRACE_SECONDS = 30.0

WindDown = Callable[[float, bool], None]
_engines: list[WeakMethod[WindDown]] = []


def wind_down_on_sigterm(wind_down: WindDown) -> None:
    """The program's own handler is left alone. If that ends it normally, the stop is graceful too."""
    _engines[:] = [*(each for each in _engines if each()), WeakMethod(wind_down)]
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread can set a handler.
            signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second one ends the program at once.
    # The main thread may have been interrupted while it held a lock that the stop needs.
    threading.Thread(target=_stop, name="forerun-stop", daemon=True).start()


def _stop() -> None:
    try:
        for wind_down in filter(None, [each() for each in _engines]):
            wind_down(GRACE_SECONDS, True)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def _restore_in_child() -> None:
    _engines.clear()
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_in_child)
