"""An injected clock and scripted candidates for the failover tests."""

import asyncio
import functools

START = 1_800_000_000.0


class Clock:
    def __init__(self, time=START):
        self.time, self.slept = time, []

    def __call__(self):
        return self.time

    async def sleep(self, seconds):
        self.slept.append(seconds)
        self.time += seconds


class Script:
    """Each candidate gives its outcomes in order and repeats the last. One with no script serves its name."""

    def __init__(self, **outcomes):
        self.outcomes, self.calls = outcomes, []

    async def __call__(self, candidate):
        name = str(candidate)
        self.calls.append(name)
        left = self.outcomes.get(name, [name])
        outcome = left.pop(0) if len(left) > 1 else left[0]
        if isinstance(outcome, BaseException):
            raise outcome
        return await outcome if isinstance(outcome, asyncio.Future) else outcome


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run
