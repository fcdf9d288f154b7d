"""The one workflow of the simulation, which interprets a plan, and its steps.

All that the code sees goes into one checksum, which is an argument of every step. So a replay that sees
anything else, or the same things in another order, calls its next step differently.
"""

import asyncio
import types
import zlib

import forerun as fr
from forerun.workflows.loop import current_vm

from .plans import HOOKS, TOKENS

QUEUES = {
    "q0": fr.Queue("q0", concurrency=1),
    "q1": fr.Queue("q1", concurrency=2, rate=(2, 5.0)),
    "q2": fr.Queue("q2", concurrency=1),
}
witness = None  # the current simulation's


class Flaky(Exception):
    pass


@types.coroutine
def _pause():
    yield


async def _body(label, checksum, pauses, chunks, failures, abort=None, aborts=False):
    info = fr.step_info()
    serial = witness.body_began(info, label, checksum, chunks)
    for index in range(chunks):
        await fr.emit([serial, index])
    for _ in range(pauses):
        if not (abort and abort.aborted):
            await _pause()
    if aborts:
        abort.abort(serial)
    if info.attempt <= failures:
        raise Flaky(serial)
    return [serial, "x" * (label % 4 * 40)]


STEPS = {
    "plain": fr.Step(_body, name="plain"),
    "patient": fr.Step(_body, name="patient", retry=fr.Retry(attempts=3, delay=60)),
    "barrier": fr.Step(_body, name="barrier", barrier=True, retry=fr.Retry(attempts=2, delay=0)),
    "once": fr.Step(_body, name="once", retry=fr.Retry(attempts=1)),
}


@fr.workflow
async def program(plans):
    mind = _Mind()
    await mind.do(plans[0])
    mind.see("the end")
    if plans[1:]:
        fr.continue_as_new(plans[1:])
    return mind.checksum


class _Mind:
    def __init__(self):
        self.vm = current_vm()
        self.view = witness.view_of(self.vm)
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
        witness.call_began(self.view, label)
        try:
            serial, _ = await STEPS[kind](label, self.checksum, *behaviour)
        except Flaky as error:
            if label % 3 == 0:
                raise LookupError(label) from error  # which nothing catches
            raise
        finally:
            witness.call_ended(self.view, label)
        witness.result_seen(self.view, serial, STEPS[kind].barrier)
        self.see("result", serial)

    async def _gather(self, *nodes):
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
        self.see("answer", await fr.suspend(label, {"type": "integer"}))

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

    async def _send(self, label, target):
        value = f"{fr.run_id()}/{label}"
        if target in TOKENS:
            await fr.send.aio(target, value)
        else:
            await fr.Run(target).send.aio(HOOKS[0], value)
        self.see("sent", value)

    async def _child(self, queue, plan):
        self.see("child", await program.options(queue=QUEUES.get(queue))([plan]))

    async def _start(self, queue, plan):
        self.see("started", (await program.options(queue=QUEUES.get(queue)).start.aio([plan])).id)

    async def _draw(self, label):
        self.see("drew", fr.random().random(), str(fr.uuid()))
        fr.set_attributes(drawn=str(label))

    async def _fail(self):
        raise LookupError(self.checksum)
