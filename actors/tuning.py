"""Settings for the engine's own processes, where Python's defaults cost much of a step's time."""

import gc
import select
import selectors

_THRESHOLDS = 20_000, 10, 10
_EPOLL_SECONDS = 0.001
_NEAR_SECONDS = 2 * _EPOLL_SECONDS
_SELECT_LIMIT = 1024  # select() refuses higher descriptors


def calm_collector() -> None:
    """Ray's own objects make a full collection take 50 ms, and a batch of runs sets off several."""
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)


class PunctualSelector(selectors.DefaultSelector):
    """epoll rounds a wait up to a millisecond, so mail that interrupts a step's sleep would lengthen it."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout and timeout > _NEAR_SECONDS:
            timeout -= _EPOLL_SECONDS  # The loop then comes back to wait for the rest.
        elif timeout and self.fileno() < _SELECT_LIMIT:
            if not select.select([self], [], [], timeout)[0]:
                return []
            timeout = 0
        return super().select(timeout)
