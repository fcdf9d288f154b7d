"""Workflows for the tests of retries, forks and upgrades. Their effects are lines of a file."""

import asyncio
from contextlib import suppress

from harness import gate, mark

import forerun as fr


async def _act(folder, name):
    """It fails while there is a file `broken-NAME`, and waits while there is a `slow-NAME`."""
    key = fr.step_info().idempotency_key
    mark(folder / "tries", name, key)
    if (folder / f"slow-{name}").exists():
        await gate(folder / "go")
    if (folder / f"broken-{name}").exists():
        raise fr.FatalError("it broke")
    mark(folder / "effects", name, key)
    return name


@fr.step
async def act(folder, name, *more):
    return await _act(folder, name)


@fr.step
async def refund(folder):
    return await _act(folder, "refund")


@fr.step(retry=fr.Retry(attempts=1))
async def pay(folder):
    return await _act(folder, "pay")


@fr.workflow
async def chain(folder, names):
    return [await act(folder, name) for name in names]


@fr.workflow
async def saga(folder):
    await act(folder, "charge")
    try:
        await act(folder, "ship")
    except (Exception, asyncio.CancelledError):
        await refund(folder)
        raise
    return await act(folder, "shipped")


@fr.workflow
async def batch(folder, count, width=4):
    room = asyncio.Semaphore(width)

    async def one(item):
        async with room:
            return await act(folder, str(item), fr.now(), fr.uuid(), fr.run_id())

    results = await asyncio.gather(*map(one, range(count)), return_exceptions=True)
    for each in results:
        if isinstance(each, Exception):
            raise each
    return results


@fr.workflow
async def tree(folder, depth, id=None):
    """Each level has a step before its child and one after."""
    await act(folder, f"before{depth}")
    below = await tree.options(id=id and f"{id}-{depth}")(folder, depth - 1, id) if depth else []
    return [*below, await act(folder, f"after{depth}")]


@fr.workflow
async def tolerant(folder):
    with suppress(fr.FatalError):
        await act(folder, "optional")
    return [await act(folder, "a"), await act(folder, "b")]


@fr.workflow
async def pays(folder):
    return await pay(folder)


@fr.workflow
async def pays_and_thanks(folder):
    return [await pay(folder), await act(folder, "thanks")]


@fr.step
async def answer(text, prompt, *, tone="plain"):
    return f"{prompt}/{tone}: {text}"


@fr.workflow
async def chat(folder):
    replies = []
    async for text in fr.hook("say", str):
        if text == "bye":
            break
        replies.append(await answer(text, "Be breif"))
    return replies


@fr.workflow
async def corrected_chat(folder):
    replies = []
    async for text in fr.hook("say", str):
        if text == "bye":
            break
        if fr.patched("moderation"):
            await act(folder, f"moderate-{text}")
        replies.append(await answer(text, "Be brief", tone="warm"))
    return replies


@fr.workflow
async def helper(folder):
    return [await act(folder, "greet"), await fr.hook("go"), "v1"]


@fr.workflow
async def manager(folder):
    return [*await helper.options(id=folder.name)(folder), "v1"]
