"""The requests that a log has yet to answer, because they wait for a run."""

from collections import defaultdict

from forerun.storage.model.requests import Request

Key = tuple[str, int]  # a peer and its ticket


class Waits:
    """The open requests, by run and by peer. Changes can be undone, for a transaction that has to run
    again.
    """

    def __init__(self) -> None:
        self.by_run: dict[str, dict[Key, Request]] = {}
        self._by_peer: defaultdict[str, dict[int, str]] = defaultdict(dict)
        self._before: dict[Key, Request | None] = {}

    def add(self, key: Key, request: Request) -> None:
        self._before.setdefault(key, None)
        self.by_run.setdefault(request.run_id, {})[key] = request
        self._by_peer[key[0]][key[1]] = request.run_id

    def remove(self, key: Key) -> None:
        if (run_id := self._by_peer[key[0]].pop(key[1], None)) is not None:
            waits = self.by_run[run_id]
            self._before.setdefault(key, waits.pop(key))
            if not waits:
                del self.by_run[run_id]

    def remove_peer(self, peer: str) -> None:
        for ticket in list(self._by_peer[peer]):
            self.remove((peer, ticket))
        del self._by_peer[peer]

    def mark(self) -> None:
        self._before = {}

    def undo(self) -> None:
        """Goes back to the last `mark`."""
        for key, request in list(self._before.items()):
            self.remove(key)
            if request:
                self.add(key, request)
