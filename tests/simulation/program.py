"""The one workflow of the simulation, which interprets a plan, and its steps.

All that the code sees goes into one checksum, which is an argument of every step. So a replay that sees
anything else, or the same things in another order, calls its next step differently. A step returns
another value at each execution, as a model does.
"""

import asyncio
import zlib
from contextlib import suppress
from itertools import product

import forerun as fr
from forerun.client.operations import ClientCall
from forerun.workflows.vm.core import current_vm

from .plans import CHAT, STEP_QUEUES, TOKENS
from .witness import current_body

QUEUES = {
    "q0": fr.Queue("q0", concurrency=1),
    "q1": fr.Queue("q1", concurrency=2, rate=(2, 5.0)),
    "q2": fr.Queue("q2", concurrency=1),
    "k0": fr.Queue("k0", concurrency=2, per_key=1),
    "k1": fr.Queue("k1", per_key=1, rate=(2, 5.0)),
    "k2": fr.Queue("k2", per_key=1),
    "c0": fr.Queue("c0", concurrency=1),
    # These are for steps.
    "s0": fr.Queue("s0", concurrency=1),
    "s1": fr.Queue("s1", concurrency=2, per_key=1),
    "s2": fr.Queue("s2", per_key=2, rate=(3, 0.5)),
}
TIMEOUT = 0.3
world = None  # the current simulation


class Flaky(Exception):
    pass


@ClientCall
def _send(body):
    """A client call, so it waits as `fr.send` does. The simulated client carries the message."""
    world.witness.published(body, "a send")
    world.client.send(body.info.run_id)
    yield from ()


async def _act(body, what, seconds=None):
    match what:
        case "pause":
            await body.loop.pause()
        case "emit":
            body.chunks += 1
            await fr.emit([body.serial, body.chunks - 1])
        case "tag":
            fr.set_attributes(body=str(body.serial))
        case "send":
            await _send.aio(body)
        case "nap":
            await asyncio.sleep(seconds)
        case "deaf":
            until = world.now + seconds
            while world.now < until:
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(until - world.now)
        case "block":
            world.happened["blocked loops"] += 1
            body.loop.block(seconds)
            await asyncio.sleep(0)


async def _body(label, checksum, acts, failures, abort=None, aborts=False):
    body = current_body.get()
    for act in acts:
        if not (abort and abort.aborted):
            await _act(body, *act)
    if aborts:
        abort.abort(body.serial)
    if fr.step_info().attempt <= failures:
        raise Flaky(body.serial)
    return [body.serial, "x" * (label % 4 * 40)]


_MANNERS = {
    "plain": {},
    "patient": {"retry": fr.Retry(attempts=3, delay=60)},
    "barrier": {"barrier": True, "retry": fr.Retry(attempts=2, delay=0)},
    "once": {"retry": fr.Retry(attempts=1)},
    "speculative": {"speculative": True},
    "speculative once": {"speculative": True, "retry": fr.Retry(attempts=1)},
}


def _key_of(label, *args):
    return label % 3 or None


def _define_step(manner, place, timed, queue):
    step = fr.Step(
        _body,
        name=f"{manner} {place}{timed}{queue}",
        queue=QUEUES[queue.split()[-1]] if queue else None,
        queue_key=_key_of if queue else None,
        timeout=TIMEOUT if timed else None,
        remote={"needs": {"CPU": 1}, "runtime_env": None} if "remote" in place else None,
        **_MANNERS[manner],
    )
    step.is_async = "thread" not in place
    return step


class _Model:
    """Gives a route its method. `providers.py` answers the calls."""

    async def ask(self, *args): ...


class _Bindings:
    def current(self):
        return world.providers.binding()


def _define_routed_step(speculative):
    route = fr.route("model", {"a": fr.candidate(_Model)}, speculative=speculative)
    route._bindings = _Bindings()
    return route.ask


_KINDS = product(_MANNERS, ("loop", "thread", "remote", "remote thread"), ("", " timed"), ("", *STEP_QUEUES))
STEPS = {step.name: step for step in (_define_step(*kind) for kind in _KINDS)}
STEPS |= {"route": _define_routed_step(False), "speculative route": _define_routed_step(True)}


@fr.workflow
async def program(plans=None):
    plans = plans or world.talk.plans
    mind = _Mind()
    await mind.do(plans[0])
    mind.see("the end")
    if plans[1:]:
        fr.continue_as_new(plans[1:])
    return mind.checksum


class _Mind:
    def __init__(self):
        self.vm = current_vm()
        self.view = world.witness.view_of(self.vm)
        self.checksum = 0
        self.hooks = {}
        self.strays = []

    def see(self, *what):
        if not self.vm.closed:
            sight = (*what, self.vm.now)
            self.view.sights.append(sight)
            self.checksum = zlib.crc32(repr(sight).encode(), self.checksum)

    async def do(self, node):
        try:
            await getattr(self, "_" + node[0])(*node[1:])
        except (fr.ForerunError, Flaky, TimeoutError) as error:
            self.see("error", type(error).__name__, error.args if isinstance(error, Flaky) else ())
        except asyncio.CancelledError:
            self.see("cancelled", node[0])
            raise

    async def _sequence(self, *nodes):
        for node in nodes:
            await self.do(node)

    async def _step(self, kind, label, *behaviour):
        world.witness.call_began(self.view, label)
        try:
            serial, _ = await STEPS[kind](label, self.checksum, *behaviour)
        except Flaky as error:
            if label % 3 == 0:
                raise LookupError(label) from error  # which nothing catches
            raise
        finally:
            world.witness.call_ended(self.view, label)
        world.witness.result_seen(self.view, serial, STEPS[kind].barrier)
        self.see("result", serial)

    async def _choose(self, *nodes):
        await self.do(nodes[self.checksum % len(nodes)])

    async def _gather(self, *nodes):
        if len(nodes) > 2:
            await fr.map(self.do, nodes, concurrency=2)
        else:
            await asyncio.gather(*map(self.do, nodes))

    async def _group(self, *nodes):
        async with asyncio.TaskGroup() as group:
            for node in nodes:
                group.create_task(self.do(node))

    async def _race(self, *nodes):
        tasks = [asyncio.create_task(self.do(node)) for node in nodes]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self.see("won", [tasks.index(task) for task in done])
        for task in pending:
            task.cancel()

    async def _as_completed(self, *nodes):
        async def numbered(index):
            await self.do(nodes[index])
            return index

        for finished in asyncio.as_completed([numbered(index) for index in range(len(nodes))]):
            self.see("finished", await finished)

    async def _timeout(self, seconds, node):
        async with asyncio.timeout(seconds):
            await self.do(node)

    async def _wait_for(self, seconds, node):
        await asyncio.wait_for(self.do(node), seconds)

    async def _background(self, node):
        self.strays.append(asyncio.create_task(self.do(node)))

    async def _compensate(self, node, compensation):
        try:
            await self.do(node)
        finally:
            await self.do(compensation)

    async def _sleep(self, seconds):
        await asyncio.sleep(seconds)
        self.see("slept")

    async def _receive(self, name):
        if name not in self.hooks:
            self.hooks[name] = fr.hook(name, int) if name == "number" else fr.hook(name)
        self.see("message", await self.hooks[name])

    async def _claim(self, token, force, node):
        async with fr.hook(token, token=token, force=force) as hook:
            await self.do(node)
            self.see("message", await hook)

    async def _suspend(self, label):
        try:
            self.see("answer", await fr.suspend(label, {"type": "integer"}))
        except asyncio.CancelledError:
            if not self.vm.replaying:  # Chance alone seldom brings an answer just as the code stops waiting.
                world.client.answer(self.vm.run_id)
            raise

    async def _abort(self, step, by_step, node):
        abort = fr.Abort()
        abort.on_abort(lambda reason: self.see("aborted", reason))

        async def meanwhile():
            await self.do(node)
            self.see("is aborted", abort.aborted)
            abort.abort("by the code")

        async def listen():
            self.see("heard", await abort.wait())

        listener = asyncio.create_task(listen())
        try:
            await asyncio.gather(self.do([*step, abort, by_step]), meanwhile())
        finally:
            listener.cancel()

    async def _send(self, label, target, name):
        value = f"{fr.run_id()}/{label}"
        if name == "number" and label % 3:  # The others are of the wrong type, for the receiver to refuse.
            value = -zlib.crc32(value.encode())
        if target in TOKENS:
            await fr.send.aio(target, value)
        else:
            await fr.Run(target).send.aio(name, value)
        self.see("sent", value)

    async def _turn(self, replies, node):
        hook = self.hooks.get("say") or self.hooks.setdefault("say", fr.hook("say", int, reply=list))
        async with asyncio.timeout(20):
            request = await hook
        self.see("message", request.value)
        await self.do(node)
        fr.set_state(self.checksum)
        self.see("state", self.checksum)
        if replies:
            self._reply(request)

    async def _close(self):
        for request in await self.hooks["say"].close():
            self.see("message", request.value)
            self._reply(request)

    def _reply(self, request):
        request.reply(reply := [request.value, self.checksum])
        self.see("reply", reply)

    async def _talk(self, label, waits):
        chat, value = program.options(id=CHAT), -zlib.crc32(f"{fr.run_id()}/{label}".encode())
        said = await (chat.call if waits else chat.send).aio("say", value)
        world.ledger.expect(not waits or said[0] == value, f"{fr.run_id()} got {said} in reply to {value}")
        self.see("talked", said)

    def _in_queue(self, name):
        return program.options(queue=QUEUES[name], queue_key=_key_of(self.checksum)) if name else program

    async def _child(self, queue, plan):
        self.see("child", await self._in_queue(queue)([plan]))

    async def _start(self, queue, plan):
        self.see("started", (await self._in_queue(queue).start.aio([plan])).id)

    async def _draw(self, label):
        self.see("drew", fr.random().random(), str(fr.uuid()), fr.patched("a patch"))
        fr.set_attributes(drawn=str(label))

    async def _fail(self):
        raise LookupError(self.checksum)
