"""The workflows that `features.py` times."""

import asyncio
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from systems.on_forerun import add_one, chain

import forerun as fr

PROVIDER = fr.Queue("provider", concurrency=8, per_key=2)


@fr.step
async def through(outage: str, value: int) -> int:
    """Fails while that file exists."""
    if Path(outage).exists():
        raise fr.FatalError("there is an outage")
    return value


@fr.workflow
async def fragile(steps: int, outage: str) -> int:
    value = 0
    for _ in range(steps):
        value = await add_one(value)
    return await through(outage, value)


@fr.workflow
async def fragile_map(items: int, outage: str) -> int:
    """A tenth of its items fail."""
    results = await fr.map(
        lambda item: through("/no/outage" if item % 10 else outage, item), range(items), tolerate=items
    )
    if failed := [each for each in results if isinstance(each, Exception)]:
        raise failed[0]
    return len(results)


@fr.workflow
async def saga(steps: int) -> int:
    undone = []

    async def undo(value: int) -> None:
        undone.append(await add_one(value))

    with suppress(LookupError):
        async with AsyncExitStack() as stack:
            for value in range(steps):
                stack.push_async_callback(undo, await add_one(value))
            raise LookupError("out of stock")
    return len(undone)


@fr.workflow
async def waits_after(steps: int) -> int:
    value = 0
    for _ in range(steps):
        value = await add_one(value)
    return value + await fr.hook("inbox", int)


@fr.workflow
async def alert(run_id: str) -> str:
    return run_id


@fr.workflow
async def chat() -> None:
    turns = 0
    async for request in fr.hook("say", str, reply=str):
        fr.set_state(turns := await add_one(turns))
        request.reply(request.value.upper())


@fr.workflow
async def chat_with_history(turns: int) -> None:
    history = [f"{turn:0100}" for turn in range(turns)]
    fr.set_state(history)
    async for request in fr.hook("say", str, reply=str):
        fr.set_state(history := [*history, request.value])
        request.reply(request.value.upper())


@fr.workflow
async def one_turn() -> str:
    request = await fr.hook("say", str, reply=str)
    request.reply(request.value.upper())
    return request.value


@fr.step(retry=fr.Retry(attempts=2, delay=0))
async def speak(chunks: int, stumbles: bool) -> int:
    for index in range(chunks):
        await fr.emit(f"word {index}")
    if stumbles and fr.step_info().attempt == 1:
        raise ConnectionError("cut off")
    return chunks


@fr.workflow
async def speech(steps: int, chunks: int, stumbles: bool) -> int:
    return sum(await fr.map(lambda _: speak(chunks, stumbles), range(steps)))


@fr.workflow
async def mapped(items: int) -> int:
    return len(await fr.map(add_one, range(items)))


@fr.workflow
async def family(children: int) -> int:
    return len(await fr.map(lambda number: chain(number, 1), range(children)))


@fr.step
async def save(times: int, kilobytes: int) -> int:
    for done in range(times):
        await fr.checkpoint((done, bytes([done % 256]) * kilobytes * 1000))
    return times


@fr.workflow
async def saving(times: int, kilobytes: int) -> int:
    return await save(times, kilobytes)


@fr.step(queue=PROVIDER, queue_key=lambda value: value % 10)
async def in_turn(value: int) -> int:
    return value


@fr.workflow
async def taking_turns(steps: int) -> int:
    return len(await asyncio.gather(*map(in_turn, range(steps))))


@fr.workflow
async def tenants(runs: int) -> int:
    """Each key has two runs."""
    queue = fr.Queue("tenants", concurrency=20, per_key=1)
    children = (chain.options(queue=queue, queue_key=number // 2)(number, 1) for number in range(runs))
    return len(await asyncio.gather(*children))
