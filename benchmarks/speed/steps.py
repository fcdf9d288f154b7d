"""What a step costs, live and on replay."""

import asyncio
import secrets
from functools import partial
from statistics import median

import workloads
from systems import on_forerun
from systems.on_forerun import Forerun
from timing import check, timed

import forerun as fr
from forerun.actors.cluster.address import Address
from forerun.client.setup import current, using
from forerun.storage.db.keys import chosen_keys
from speed.bench import LINEAR, Bench, elapsed_ms, ratio, typical


@fr.step
def add_one_on_thread(value: int) -> int:
    return value + 1


@fr.step(num_cpus=1)
def add_one_remotely(value: int) -> int:
    return value + 1


@fr.workflow
async def def_chain(steps: int) -> int:
    value = 0
    for _ in range(steps):
        value = await add_one_on_thread(value)
    return value


@fr.workflow
async def remote_fan_out(steps: int) -> list[int]:
    return await asyncio.gather(*(add_one_remotely(value) for value in range(steps)))


async def chain(bench: Bench) -> None:
    await bench.in_round_trips(
        "a step in a chain of 300", await typical(lambda: workloads.chain(Forerun())), 0.6
    )
    await bench.scaling("a step in a chain of {}", lambda steps: workloads.chain(Forerun(), steps), 3000)


async def throughput(bench: Bench) -> None:
    async def cost(runs: int) -> float:
        return 1000 / await workloads.throughput(Forerun(), runs)

    what = "600 five-step runs, 100 at a time"
    each = await typical(lambda: cost(600), seconds=3)
    bench.report(what, 1000 / each, "a second")
    bench.report(what, await bench.round_trip() / each, "per R", least=2)
    await bench.scaling("a five-step run, one of {}", cost, 3000)


async def encrypted(bench: Bench) -> None:
    """A second engine has an encrypted store, so that the two can take turns."""
    address = Address(f"sqlite:///{bench.folder / 'encrypted.db'}", keys=chosen_keys(secrets.token_hex(32)))

    async def with_a_key() -> float:
        with using(current(address)):
            return await workloads.throughput(Forerun(), 600)

    share = await ratio(with_a_key, lambda: workloads.throughput(Forerun(), 600), seconds=10)
    bench.report("throughput with key=, against none", share, "x", least=0.9)


async def gather(bench: Bench) -> None:
    async def cost(steps: int) -> float:
        return await workloads.gather(Forerun(), steps) / steps

    await bench.in_round_trips(
        "a gather of 500 steps", await typical(lambda: workloads.gather(Forerun())), 40
    )
    await bench.scaling("a step in a gather of {}", cost, 5000)


async def def_steps(bench: Bench) -> None:
    async def cost(steps: int) -> float:
        return await timed(def_chain.run.aio(steps), steps) / steps

    await bench.scaling("a def step in a chain of {}", cost, 1000)


async def remote_steps(bench: Bench) -> None:
    async def cost(steps: int) -> float:
        return await timed(remote_fan_out.run.aio(steps), list(range(1, steps + 1))) / steps

    await bench.scaling("a remote step in a gather of {}", cost, 500)


async def replay(bench: Bench) -> None:
    rates = []
    for steps in sorted({10_000, bench.size(10_000)}):
        run = await on_forerun.chain.start.aio(0, steps)
        check(await run.result.aio(), steps)
        history = await run.history.aio()
        again = partial(asyncio.to_thread, fr.testing.replay, on_forerun.chain, history)  # in a new VM
        elapsed = median([await elapsed_ms(again()) for _ in range(5)])
        rates.append(steps / elapsed * 1000)
        bench.report(f"cold replay of {steps:,} steps", rates[-1], "a second", least=50_000)
    if bench.large:
        bench.report("growth in unit cost at ten times the size", rates[0] / rates[1], "x", most=LINEAR)
