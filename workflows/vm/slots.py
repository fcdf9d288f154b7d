"""What a run's steps have in queues. The code sees none of it, so a replay needn't agree with it."""

from typing import NamedTuple

from forerun.storage.model import events as ev
from forerun.workflows.vm.core import Core


class Ticket(NamedTuple):
    """The request of a step's next attempt for a slot in a queue."""

    queue: str
    is_admitted: bool = False


class Slots:
    """Follows the log, so that any holder of the run knows which tickets the store has for it."""

    def __init__(self, vm: Core) -> None:
        self._calls, self._agenda = vm.open_calls, vm.agenda
        self.tickets: dict[str, Ticket] = {}  # by their steps' positions

    def queued(self, event: ev.StepQueued) -> None:
        self.tickets[event.position] = Ticket(event.queue.name)
        if call := self._calls.get(event.position):  # Any earlier attempt is over, as is its retry delay.
            call.started = call.resting = False
            self._agenda.discard(event.position)

    def admitted(self, event: ev.StepAdmitted) -> None:
        """The holder may have given the ticket up before it read this."""
        if self.tickets.get(event.position) == Ticket(event.queue):
            self.tickets[event.position] = Ticket(event.queue, is_admitted=True)
            self._mark_changed(event.position)

    def released(self, event: ev.SlotReleased) -> None:
        self.tickets.pop(event.position, None)

    def revoke(self) -> None:
        for position in self.tickets:
            self._mark_changed(position)
        self.tickets.clear()

    def _mark_changed(self, position: str) -> None:
        if call := self._calls.get(position):
            call.mark_changed()
