"""Generates workflows, as nested lists that `program.py` interprets."""

from itertools import count

HOOKS = ("any", "other", "number")
TOKENS = ("red", "blue")
RUN_IDS = ("r0", "r1", "r2")
CHAT = "chat"  # the id that start-or-send reaches
STEP_QUEUES = (" in s0", " in s1", " in s2")
_DURATIONS = (0.001, 0.01, 0.05, 0.3, 20, 3600)
_LEAVES = ("step", "chain", "sleep", "receive", "suspend", "send", "draw", "child", "start", "fail")
_BRANCHING = ("choose", "gather", "group", "race", "as_completed")
_WRAPPING = ("timeout", "wait_for", "claim", "abort", "compensate", "background", "sequence")
_MANNERS = ("plain", "patient", "barrier", "once", "speculative", "speculative", "speculative once")
# The first two blocks end just as the watchdog first sees them, and just as it retires their actor.
_BLOCKS = (["block", 1.01], ["block", 2.01], ["block", 8])
_ACTS = (["emit"], ["tag"], ["send"], ["nap", 0.05], ["nap", 1], ["deaf", 9], *_BLOCKS)


class Planner:
    """Each seed uses some features only, so that those few meet often."""

    def __init__(self, rng, talks):
        self.rng = rng
        self._labels = count()
        self._leaves = ["step", "chain", *rng.sample(_LEAVES, 4), *rng.sample(("receive", "contest"), 1)]
        self._leaves += ["talk"] * talks
        self._inner = rng.sample(_BRANCHING + _WRAPPING, 4)
        self._manners = [*rng.choices(("plain", "speculative"), k=3), *rng.sample(_MANNERS, 2)]
        self._places = ["loop", "loop", *rng.sample(("loop",) * 3 + ("thread", "remote", "remote thread"), 2)]
        self._acts = [["pause"], ["pause"], *rng.sample(_ACTS, rng.choice((1, 2, 3)))]
        self._timed = rng.choice((0, 0, 0.5))
        self._routed = rng.choice((0, 0, 0, 0.5))
        self._failing = rng.choice((0, 0, 0.15, 0.4))
        self._queued = rng.choice((0, 0, 0, 0.7))

    def plans(self):
        """One plan for each log of a run, which continues as new between them."""
        logs = self.rng.choice((1, 1, 1, 1, 2, 3))
        return [self._sequence(self.rng.randint(2, 7) // logs + 1, 0) for _ in range(logs)]

    def conversation(self):
        """The plans of every run of the chat. It may read none, close its hook, or wrap up unawares."""
        rng, plans = self.rng, []
        for _ in range(rng.choice((1, 1, 2))):
            turns = [["turn", rng.random() < 0.9, self._filler()] for _ in range(rng.choice((1, 1, 2, 3)))]
            closing = [["close"]] if rng.random() < 0.3 else []
            failing = [["fail"]] if rng.random() < 0.15 else []
            plans.append(["sequence", self._filler(), *turns, *closing, self._filler(), *failing])
        return plans

    def _filler(self):
        step = self._step()
        step[-1] = 0  # A failure that comes at every run could keep the chat from ever reading.
        step[1] = step[1].replace("route", "plain loop").replace("speculative plain", "speculative")
        return self.rng.choice((["sequence"], ["sleep", 0.01], step, step))

    def _sequence(self, size, generation):
        nodes = []
        while size > 0:
            share = self.rng.randint(1, min(size, 4))
            nodes.append(self._node(share, generation))
            size -= share
        return ["sequence", *nodes]

    def _node(self, size, generation):
        rng = self.rng
        if size == 1:
            return self._leaf(generation)
        kind = rng.choice(self._inner)
        if kind in _BRANCHING:
            sizes = (size // 2, size - size // 2, 1)[: rng.choice((2, 2, 3))]
            return [kind, *(self._sequence(each, generation) for each in sizes)]
        inner = self._sequence(size - 1, generation)
        match kind:
            case "timeout" | "wait_for":
                return [kind, rng.choice(_DURATIONS), inner]
            case "claim":
                return [kind, rng.choice(TOKENS), rng.random() < 0.5, inner]
            case "abort":
                return [kind, self._step(), rng.random() < 0.5, inner]
            case "compensate":
                return [kind, inner, self._leaf(generation) if rng.random() < 0.3 else self._step()]
        return [kind, inner]

    def _leaf(self, generation):
        rng = self.rng
        match kind := rng.choice(self._leaves):
            case "chain":
                if rng.random() < 0.15:  # Nothing in this one stops the code from getting far ahead.
                    return [
                        "sequence",
                        *(["step", "speculative loop", next(self._labels), [], 0] for _ in range(13)),
                    ]
                return ["sequence", *(self._step() for _ in range(rng.randint(2, 6)))]
            case "contest":
                wait = rng.choice((["receive", rng.choice(HOOKS)], ["suspend", next(self._labels)]))
                steps = ["sequence", *(self._step() for _ in range(rng.randint(1, 4)))]
                return [rng.choice(("race", "race", "gather")), wait, steps]
            case "talk":
                return [kind, next(self._labels), rng.random() < 0.7]
            case "sleep":
                return [kind, rng.choice(_DURATIONS)]
            case "receive":
                return [kind, rng.choice(HOOKS)]
            case "suspend" | "draw":
                return [kind, next(self._labels)]
            case "send":
                return [
                    kind,
                    next(self._labels),
                    rng.choice(RUN_IDS + TOKENS),
                    rng.choice((HOOKS[0], "number")),
                ]
            case "child" | "start" if generation < 2:
                # A child in its parent's queue could wait for ever for the parent's slot.
                queue = f"{rng.choice('qk')}{generation + 1}" if rng.random() < 0.3 else None
                return [kind, queue, self._sequence(rng.randint(1, 2), generation + 1)]
            case "fail" if rng.random() < 0.4:
                return [kind]
        return self._step()

    def _step(self):
        rng = self.rng
        failures = rng.choice((1, 1, 2, 9)) if rng.random() < self._failing else 0
        manner, place = rng.choice(self._manners), rng.choice(self._places)
        name = f"{manner} {place}" + " timed" * (rng.random() < self._timed)
        if rng.random() < self._queued:
            name += rng.choice(STEP_QUEUES)
        if rng.random() < self._routed:
            name = "speculative route" if "speculative" in manner else "route"
        acts = rng.choices(self._acts, k=rng.choice((0, 0, 0, 1, 2, 3)))
        # Only a step on its actor's loop can block that loop.
        acts = [["nap", act[1]] if act[0] == "block" and place != "loop" else act for act in acts]
        return ["step", name, next(self._labels), acts, failures]
