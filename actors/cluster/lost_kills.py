"""Ends an actor that Ray has given up, if Ray's order to end it was lost in a partition.

Its process would otherwise stay for minutes at least, and a node's log could take its successor's sessions.
"""

import os
import threading
import time
from contextlib import suppress

import ray

from forerun.actors.cluster import ray_settings

_LONELY_SECONDS = 10.0


class LostKillWatch:
    """It asks Ray only once the supervisor has stopped calling, so a healthy actor costs the head nothing."""

    def __init__(self) -> None:
        self._actor_id = str(ray.get_runtime_context().get_actor_id())
        self._was_called = True
        threading.Thread(target=self._watch, name="forerun-lost-kill", daemon=True).start()

    def note_call(self) -> None:
        self._was_called = True

    def _watch(self) -> None:
        while True:
            time.sleep(_LONELY_SECONDS)
            self.check()

    def check(self) -> None:
        was_called, self._was_called = self._was_called, False
        with suppress(Exception):  # The head may still be out of reach.
            if not was_called and ray_settings.live_pid_of(self._actor_id) != os.getpid():
                os._exit(1)
