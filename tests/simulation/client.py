"""The outside world: starts runs, disturbs them, and holds the engine to its receipts."""

from itertools import count

from msgspec.structs import replace

from forerun.errors import StoreUnavailable
from forerun.storage.admin import queries
from forerun.storage.codec.values import decode, encode
from forerun.storage.log import verdicts
from forerun.storage.model import events as ev
from forerun.storage.model import requests as rq
from forerun.storage.model.messages import Ask
from forerun.storage.model.rows import slot_of

from .ledger import require
from .network import Line
from .plans import CHAT, HOOKS, RUN_IDS, Planner
from .program import QUEUES, program

VERSIONS = ("v1", "v2")
_MEDDLING = ("send", "send_to_token", "answer", "wake", "cancel", "kill", "await_result")
_REFUSALS = {
    rq.Send: ("NotFound", "RunEnded", "InvalidInput"),
    rq.Answer: ("AnswerRefused",),
    rq.AwaitVerdict: ("AnswerRefused", "InvalidInput", "RunEnded"),
}


class Counter:
    """The client's open requests to one log. Each new session asks them all again."""

    def __init__(self, client, log):
        self.client = client
        self.open, self.unsent = {}, []
        self.line = Line("client", self, log)

    def hello(self):
        self.unsent = []
        return list(self.open.values())

    def take(self):
        unsent, self.unsent = self.unsent, []
        return unsent

    def has_mail(self):
        return bool(self.unsent)

    def receive(self, mail):
        for reply in mail:
            if ask := self.open.pop(reply.ticket, None):
                self.client.check_receipt(ask.request, reply.outcome)


class Client:
    def __init__(self, world):
        self.world, self.ledger, self.rng = world, world.ledger, world.rng
        self.counters = [Counter(self, log) for log in world.logs]
        self.unstarted = list(RUN_IDS[: self.rng.choice((1, 1, 1, 2, 2, 3))])
        self.planner = Planner(self.rng, world.talks)
        self.habits = ["send", "send", "answer", *self.rng.sample(_MEDDLING, 3)]
        if world.nodes:  # These waits are the ones that depend on a node's hints.
            self.habits += ["await_chunks", "await_suspension"]
        self.numbers = count(1)
        self._queue = QUEUES[self.rng.choice(("q0", "k0"))] if self.rng.random() < 0.3 else None

    def meddle(self):
        if self.unstarted:
            self.start()
        elif runs := [run for run in self.ledger.runs.values() if not run.pruned]:
            run = self.rng.choice([run for run in runs if not run.ending] or runs)
            getattr(self, self.rng.choice(self.habits))(run.id)

    def is_asking(self):
        lines = [counter.line for counter in self.counters]
        late = any(call[0] in lines for log in self.world.logs for call in log.calls)
        return late or any(counter.open for counter in self.counters)

    def new_start(self, run_id, plans):
        rng = self.rng
        options = rq.Options(
            run_ahead=self.world.depth,
            all_speculative=self.world.all_speculative,
            dedicated=rng.random() < 0.03 or None,
            timeout=rng.choice((0.05, 30)) if rng.random() < 0.1 else None,
            queue=self._queue and self._queue.limits(),
            key_hash=rng.choice(("", "a", "a", "b")) if self._queue else "",
            priority=rng.randrange(2),
        )
        version, args = VERSIONS[rng.random() < 0.1], encode([[plans], {}])
        return rq.Start(run_id, program.reference, version, args, options, wait=rng.random() < 0.5)

    def start(self):
        start = self.new_start(self.unstarted.pop(0), self.planner.plans())
        self.ledger.versions[start.run_id] = start.version
        self.ask(start)

    def send(self, run_id, name=None):
        number = next(self.numbers)
        value = f"wrong {number}" if name is None and self.rng.random() < 0.25 else number
        name = name or self.rng.choice(HOOKS)
        self.ask(rq.Send(run_id, name, "", encode(value), f"key {number}", self._judge()))

    def _judge(self):
        """A program screens what it sends, and a workflow leaves that to the receiver's code."""
        return self.rng.choice((b"", None))

    def send_to_token(self, run_id):
        if self.ledger.tokens:
            number = next(self.numbers)
            self.ask(
                rq.Send("", "", self.rng.choice(self.ledger.tokens[-3:]), encode(number), f"key {number}")
            )

    def answer(self, run_id, suspension_id=None):
        value = b"%d" % next(self.numbers)
        recent = [(run.id, id) for run, id in self.ledger.suspensions[-3:] if not run.pruned]
        if suspension_id is None and recent:
            run_id, suspension_id = self.rng.choice(recent)
            value = self.rng.choice((value, value, b'"wrong"'))
        if suspension_id:
            self.ask(rq.Answer(run_id, suspension_id, value, self._judge()))

    def wake(self, run_id):
        number = next(self.numbers)
        only = ("", "1", "", "2", "", "3", "", "1.1")[number % 8]
        self.ask(rq.Wake(run_id, f"key {number}", only))

    def cancel(self, run_id):
        self.ask(rq.Cancel(run_id))

    def kill(self, run_id):
        if self.rng.random() < 0.5:
            self.ask(rq.Kill(run_id))

    def await_result(self, run_id):
        wait = rq.AwaitEnd(run_id, queries.get_run(self.world.store, run_id).generation)
        if run_id == CHAT:
            self.world.talk.note_wait(wait)
        self.ask(wait)

    def await_chunks(self, run_id):
        row = queries.get_run(self.world.store, run_id)
        length = self.rng.choice((None, row.length))
        self.ask(rq.AwaitChunks(run_id, "default", row.streams.get("default", 0), length))

    def await_suspension(self, run_id):
        self.ask(rq.AwaitSuspension(run_id))

    def ask(self, request):
        world = self.world
        if world.tell:
            world.tell(f"    client: {request!r:.2000}")
        waits = isinstance(request, rq.Wait) or getattr(request, "wait", False)
        if not waits and self.rng.random() < 0.25 and self._write_directly(request):
            return
        counter = self.counters[world.logs[0].shard.owning(slot_of(request.run_id))]
        ticket = next(self.numbers)
        counter.open[ticket] = Ask(ticket, request)
        counter.unsent.append(counter.open[ticket])
        counter.line.flush()

    def _write_directly(self, request):
        """As a program without the engine does. The logs find the write when they next look."""
        self.world.store_changed = True
        try:
            with self.world.shaky_store():
                (outcome,) = self.world.store.perform([request])
        except StoreUnavailable:
            return False
        self.check_receipt(request, outcome)
        return True

    def check_receipt(self, request, outcome):
        """Whatever a caller is told is in the ledger by now, and what is refused is not."""
        ledger, run = self.ledger, self.ledger.runs.get(request.run_id)
        told, accepted = f"{request!r:.150} got {outcome!r:.300}", outcome.status != "refused"
        self.world.happened["receipts" if accepted else "refusals"] += 1
        if run and run.pruned:
            return
        if outcome.status == "screen":
            if request.value.isdigit() if type(request) is rq.Answer else type(decode(request.value)) is int:
                self.ask(replace(request, screened=verdicts.screen_in(outcome)[1].digest))
            return
        if wait := verdicts.wait_in(outcome):
            self.ask(wait)
            return
        if isinstance(request, rq.Send) and (request.start or request.wait):
            self.world.talk.check_receipt(request, outcome, told)
            return
        if not accepted:
            kind = outcome.failure.kind.rpartition(".")[2].rpartition(":")[2]
            require(kind in _REFUSALS.get(type(request), ()), told)
        match request:
            case rq.Send():
                stored = ledger.messages[decode(request.value)] == 1
            case rq.Answer():
                stored = ledger.answers[run.id, request.suspension_id] == [request.value]
                stored = stored or (accepted and request.value in ledger.earlier_answers)
                require(not stored or request.value.isdigit(), f"an invalid answer is stored: {told}")
            case rq.AwaitVerdict():
                stored = outcome.status == "pending" or request.receipt in run.accepted
            case rq.Cancel():
                stored = any(log.ending or log.cancel_requested for log in run.logs.values())
            case rq.Kill():
                stored = any(log.ending for log in run.logs.values())
            case _:
                endings = (
                    [log.ending for log in run.logs.values()] if run else []
                )  # a retry may have followed
                if request.run_id == CHAT and type(request) is rq.AwaitEnd:
                    endings = self.world.talk.endings_for(request)
                is_result = any(_is_result(outcome, ending) for ending in endings)
                stored = run and (outcome.status in ("ok", "stalled") or is_result)
        require(bool(stored) == accepted, f"{told}, but the log says otherwise")


def _is_result(outcome, ending):
    match ending:
        case ev.Completed():
            return (outcome.status, outcome.value) == ("completed", ending.value)
        case ev.Failed():
            return (outcome.status, outcome.failure) == ("failed", ending.failure)
    return ending is not None and outcome.status == "cancelled"
