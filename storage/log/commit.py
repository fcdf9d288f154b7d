"""What a log hands its driver after a commit."""

from collections import defaultdict
from functools import partial

from msgspec import Struct, field

from forerun.storage.model.messages import Claim, Confirm, FromLog, Look
from forerun.storage.model.notices import Notice


class Commit(Struct):
    """What a log's driver has to do after one commit."""

    mail: defaultdict[str, list[FromLog]] = field(default_factory=partial(defaultdict, list))
    other_shards: set[int] = field(default_factory=set)  # those that now have something due
    short_pools: set[str] = field(default_factory=set)  # those that had no idle holder for a run
    next_due: float | None = None
    notices: list[Notice] = field(default_factory=list)  # for the operator's log
    looks: dict[str, Look] = field(default_factory=dict)  # a node's, for the runs' homes
    # Mail whose entries are read at the end, all in one query.
    unfilled: list[tuple[Claim | Confirm, tuple[str, int, int]]] = field(default_factory=list)

    def due(self, when: float | None) -> None:
        if when is not None and (self.next_due is None or when < self.next_due):
            self.next_due = when

    def begin_with(self, earlier: "Commit") -> None:
        for peer, mail in earlier.mail.items():
            self.mail[peer][:0] = mail
        self.due(earlier.next_due)
