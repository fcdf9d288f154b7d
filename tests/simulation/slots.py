"""Who has a slot in which queue, by the committed events alone."""

from collections import Counter, defaultdict

from forerun.storage.model import events as ev


def is_within(queue, keys):
    """Whether the queue's limits allow these counts by key."""
    fits_all = not queue.concurrency or keys.total() <= queue.concurrency
    return fits_all and (not queue.per_key or max(keys.values(), default=0) <= queue.per_key)


class SlotBook:
    def __init__(self, expect, happened):
        self.admissions = defaultdict(list)  # the times, by queue
        self.paused = {}  # by name
        # Each has a queue and a key, by its run and its step's position. A run's own position is None.
        self._waiting, self._taken = {}, {}
        self._unused = Counter()  # admissions that no body has begun on
        self._changed = set()
        self._expect, self._happened = expect, happened

    def note(self, run, event):
        match event:
            case ev.Admitted():
                self._admit((run, None), (run.options.queue, run.options.key_hash), event.at)
            case ev.StepQueued():
                place = run, event.position
                self._expect(place not in self._waiting | self._taken, f"{run.id} asked twice for a slot")
                self._waiting[place] = event.queue, event.key_hash
            case ev.StepAdmitted():
                asked = self._waiting.pop((run, event.position), None)
                self._expect(asked, f"{run.id} got a slot that it had not asked for")
                if asked:
                    self._admit((run, event.position), asked, event.at)
                    self._unused[run.log, event.position] += 1
            case ev.SlotReleased():
                self._drop(lambda place: place == (run, event.position))
            case ev.SlotsRevoked():
                self._happened["slots revoked"] += bool(self._steps_of(run, self._taken))
                self._drop(lambda place: place[0] is run and place[1] is not None)
            case ev.Completed() | ev.Failed() | ev.Cancelled() | ev.Killed():
                self._drop(lambda place: place[0] is run)

    def use_admission(self, log, position):
        """Each execution needs one of its own, or a rate would not hold."""
        self._unused[log, position] -= 1
        return self._unused[log, position] >= 0

    def has_room(self, queue, key_hash):
        """False too where a rate may be in the way."""
        self._happened["waits for a paused queue"] += queue.name in self.paused
        fits = is_within(queue, self._keys(queue) + Counter([key_hash]))
        return fits and not queue.rate and queue.name not in self.paused

    def check_limits(self):
        while self._changed:
            queue = self._changed.pop()
            self._expect(is_within(queue, self._keys(queue)), f"{queue.name} overflowed")
            if queue.rate and len(times := self.admissions[queue]) > queue.rate[0]:
                count, per = queue.rate
                self._expect(times[-1 - count] + per <= times[-1], f"{queue.name} went over its rate")

    def check_at_rest(self, run, status):
        if status != "running":
            self._expect(not self._steps_of(run, self._taken), f"{run.id} is {status}, and has a step's slot")
        for queue, key_hash in self._steps_of(run, self._waiting):
            self._happened["steps that waited for a slot"] += 1
            self._expect(not self.has_room(queue, key_hash), f"a step of {run.id} waits, and there is room")

    def _admit(self, place, slot, at):
        queue = slot[0]
        self._expect(queue.name not in self.paused, f"{queue.name} is paused, and admitted {place[0].id}")
        self._taken[place] = slot
        self.admissions[queue].append(at)
        self._changed.add(queue)

    def _drop(self, matches):
        for places in (self._waiting, self._taken):
            for place in list(filter(matches, places)):
                del places[place]

    def _keys(self, queue):
        return Counter(key_hash for each, key_hash in self._taken.values() if each.name == queue.name)

    @staticmethod
    def _steps_of(run, places):
        return [slot for (owner, position), slot in places.items() if owner is run and position is not None]
