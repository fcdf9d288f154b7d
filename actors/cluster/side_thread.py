"""Work that the program's exit hooks wait for. They end Ray, and a later Ray call would start another."""

import concurrent.futures.thread  # Ray imports it, which Python refuses once the main thread has ended
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_NAME = "forerun-start"


def call(work: Callable[[], T]) -> T:
    """An executor won't do: it refuses work once the main thread has ended, while other threads go on."""
    outcome = concurrent.futures.Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=_NAME, daemon=False).start()
    return outcome.result()


def delays_exit() -> bool:
    """Whether this is such a thread, and the program would end but for it."""
    keepers = {each.name for each in threading.enumerate() if each.is_alive() and not each.daemon}
    return threading.current_thread().name == _NAME and keepers == {_NAME}
