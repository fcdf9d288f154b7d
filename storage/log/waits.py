"""The requests that a log has yet to answer, because they wait for a run."""

from collections import defaultdict

from forerun.storage.log import commands
from forerun.storage.model.requests import AwaitEnd, AwaitReply, Outcome, Request
from forerun.storage.model.rows import RunRow

Key = tuple[str, int]  # a peer and its ticket
_Moment = tuple[float, int]  # a run's `created_at`, and the length of its log


class Waits:
    """The open requests, by run and by peer. Changes can be undone, for a transaction that has to run
    again.
    """

    def __init__(self) -> None:
        self.by_run: dict[str, dict[Key, Request]] = {}
        self._by_peer: defaultdict[str, dict[int, str]] = defaultdict(dict)
        self._began: dict[Key, _Moment] = {}
        self._before: dict[Key, tuple[Request, _Moment] | None] = {}

    def add(self, key: Key, request: Request, run: RunRow) -> None:
        self._add(key, request, (run.created_at, run.length))

    def answer_from(self, run: RunRow, replies: dict[str, Outcome]) -> tuple[dict[Key, Outcome], bool]:
        """Ends the waits that a node's report settles. Also says whether the store has to tell of others."""
        answers, must_read = {}, False
        for key, wait in list(self.by_run.get(run.id, {}).items()):
            outcome = replies.get(wait.call) if type(wait) is AwaitReply else None
            if type(wait) is AwaitEnd and wait.generation == run.generation:
                if commands.awaited_end(run, wait, lambda id: None) is None:
                    continue
                outcome = run.outcome
            if outcome and self._began_before(key, run):  # A report can come after a retry.
                answers[key] = outcome
                self.remove(key)
            else:
                must_read = True
        return answers, must_read

    def _began_before(self, key: Key, run: RunRow) -> bool:
        """Whether this is a later state of the run than the one that the request was made to wait on."""
        created_at, length = self._began[key]
        return created_at == run.created_at and length < run.length

    def _add(self, key: Key, request: Request, began: _Moment) -> None:
        self._before.setdefault(key, None)
        self._began[key] = began
        self.by_run.setdefault(request.run_id, {})[key] = request
        self._by_peer[key[0]][key[1]] = request.run_id

    def remove(self, key: Key) -> None:
        if (run_id := self._by_peer[key[0]].pop(key[1], None)) is not None:
            waits = self.by_run[run_id]
            self._before.setdefault(key, (waits.pop(key), self._began.pop(key)))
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
        for key, wait in list(self._before.items()):
            self.remove(key)
            if wait:
                self._add(key, *wait)
