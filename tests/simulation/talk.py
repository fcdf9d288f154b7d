"""Talks to one id by start-or-send, and checks that its runs read each message once, in order."""

from collections import Counter

from msgspec.structs import replace

from forerun.storage.admin import queries
from forerun.storage.codec.values import decode, encode
from forerun.storage.model import events as ev
from forerun.storage.model.requests import Send
from forerun.storage.model.stretches import in_force

from .ledger import require
from .plans import CHAT
from .program import QUEUES, program

_MESSAGES = 12


class Talk:
    def __init__(self, world):
        self.world, self.ledger, self.client, self.rng = world, world.ledger, world.client, world.rng
        self.plans = self.client.planner.conversation() if world.talks else None
        self._requests = []
        self._replies = {}
        self._waits = {}  # for each wait for a result, which of the id's runs was the latest when it was made
        self._left = _MESSAGES

    def say(self):
        """A send or a call, which may repeat an earlier one's key."""
        if self._left > 0:
            self._left -= 1
            if not self._requests or self.rng.random() < 0.85:
                self._requests.append(self._request(wait=self.rng.random() < 0.5))
                if self._requests[-1].wait and CHAT in self.ledger.runs and self.rng.random() < 0.2:
                    self._requests[-1] = replace(self._requests[-1], start=None)
                self.client.ask(self._requests[-1])
            else:
                self.client.ask(self.rng.choice(self._requests))

    def _request(self, wait):
        number, start = next(self.client.numbers), self.client.new_start(CHAT, None)
        # In its callers' queue, the chat could wait for ever for the slot of one that waits for it.
        options = replace(start.options, timeout=None, queue=start.options.queue and QUEUES["c0"].limits())
        start = replace(start, args=encode([[], {}]), wait=False, options=options)
        screened = self.rng.choice((b"", None))
        return Send(
            CHAT, "say", "", encode(number), f"key {number}", screened, wait, start, (program.reference,)
        )

    def check_receipt(self, request, outcome, told):
        value = decode(request.value)
        if outcome.status == "refused":
            require(request.wait and outcome.failure.kind.endswith("RunEnded"), told)
            is_lost = (
                request.start and value not in self._read() and not any(map(self._may_leave, self._runs()))
            )
            require(not is_lost, f"{told}, and was never read")
            self.world.happened["calls with no reply"] += 1
            return
        require(self.ledger.messages[value] == 1, f"{told}, but the log says otherwise")
        if outcome.status == "completed":
            reply = decode(outcome.value)
            require(reply[0] == value and reply in self._seen("reply"), f"{told}, which no log leads to")
            require(self._replies.setdefault(value, reply) == reply, f"{told}, and another reply before")
            self.world.happened["replies"] += 1

    def note_wait(self, wait):
        self._waits[wait] = len(self._endings()) - 1

    def endings_for(self, wait):
        """Those that this wait may be told of, however late or often it arrives."""
        runs, index = self._endings(), self._waits[wait]
        if index < len(runs) - 1:
            self.world.happened["results of a run whose id had gone on"] += 1
        return runs[index]

    def _endings(self):
        """For each of the id's runs, how it has ended. A retried run has several endings."""
        runs, goes_on = [], False
        for logs in self._runs():
            runs += [] if goes_on else [[]]
            runs[-1].append(logs[-1].ending)
            goes_on = logs[-1].is_retried
        return runs

    def look_at_state(self):
        """Reads each new state as soon as anyone could."""
        self.world.db.has_new_state = False
        if CHAT in self.ledger.runs and (data := queries.state(self.world.store, CHAT)):
            state = decode(data)
            require(state in self._seen("state"), f"the state {state} is not one that its log leads to")
            self.world.happened["states"] += 1

    def at_rest(self):
        """Nobody waits for a reply from code that is gone."""
        logs = [log for log in self._logs()[:-1] if not log.is_retried]
        gone = {value for log in logs for value in self._read_in(log)}
        for ask in (ask for counter in self.client.counters for ask in counter.open.values()):
            if ask.request in self._requests and ask.request.wait:
                require(decode(ask.request.value) not in gone, f"{ask.request.key} waits for a reply in vain")

    def revive(self):
        """Sends once more if the chat has ended with unread messages, which only a few endings may do."""
        if not (unread := self._unread()):
            return False
        is_excused = self._may_leave(self._runs()[-1]) and self._left > -_MESSAGES
        require(is_excused, f"{unread} was never read, though it was acknowledged")
        self._left -= 1
        self.world.happened["chats revived"] += 1
        self.client.ask(self._request(wait=False))
        return True

    def check_reads(self):
        """What the runs read is what was stored, but for calls whose callers were told of an ending."""
        read, said = self._read(), iter(self.ledger.said)
        require(
            all(value in said for value in read), f"the chat read {read}, and was sent {self.ledger.said}"
        )
        require(self._replies.keys() <= set(self._seen("message")), "a reply came for an unread call")

    def _unread(self):
        stored = (each for log in self._logs() for each in log.events if type(each) is ev.Message)
        calls = {decode(each.value) for each in stored if each.call}
        sends = Counter(value for value in self.ledger.said if value not in calls)
        return list(sends - Counter(self._read()))

    def _read(self):
        logs = [log for log in self._logs() if not log.is_retried]
        return [value for log in logs for value in self._read_in(log)]

    def _read_in(self, log):
        read = [sight[1] for sight in self.world.audit.replay(log).sights if sight[0] == "message"]
        if type(log.ending) is ev.Killed or (log.ending and not log.views):
            # A replay goes further than the run got, so only what it had logged counts.
            events = in_force(log.events)
            counts = {each.position: each.count for each in events if type(each) is ev.MessagesRead}
            by_token = [decode(each.value) for each in events if type(each) is ev.Message and each.token]
            read = [value for value in read if value not in by_token][: counts.get("name:say", 0)]
        return [value for value in read if value in self.ledger.said]

    def _seen(self, what):
        replays = map(self.world.audit.replay, self._logs())
        return [sight[1] for each in replays for sight in each.sights if sight[0] == what]

    def _logs(self):
        return list(self.ledger.runs[CHAT].logs.values()) if CHAT in self.ledger.runs else []

    def _runs(self):
        """The logs of each of the id's runs."""
        runs = [[]]
        for log in self._logs():
            runs += [[]] if runs[-1] and runs[-1][-1].ending else []
            runs[-1].append(log)
        return runs

    def _may_leave(self, logs):
        """Whether a run has ended so that the next sender is to start its successor."""
        ending = logs[-1].ending
        return ending and (type(ending) is ev.Killed or not any(map(self._read_in, logs)))
