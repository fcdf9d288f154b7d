"""A module that uses asyncio at its top level, as agent code often does."""

import asyncio

import forerun as fr
from forerun.actors.cluster import worker


async def load(text):
    await asyncio.sleep(0.001)
    return text


LOADED = []
if worker.current():  # The patch can't be undone, so the tests' own process goes without.
    import nest_asyncio

    LOADED.append(asyncio.get_event_loop().run_until_complete(load("own loop")))
    nest_asyncio.apply()
    LOADED.append(asyncio.run(load("top level")))


@fr.step
async def nested():
    return asyncio.run(load("nested"))


@fr.workflow
async def nesting():
    return [*LOADED, *await asyncio.gather(nested(), nested())]
