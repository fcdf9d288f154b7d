"""The ways in: blocking and awaitable calls, threads, other processes and the command line."""

import asyncio
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median

from processes import child
from systems.on_forerun import chain
from timing import check, timed

import forerun as fr
from speed.bench import Bench, elapsed_ms, typical

PROGRAM = Path(__file__).resolve().parents[1] / "program.py"


def run_blocking(number: int, steps: int = 5) -> float:
    began = time.perf_counter()
    check(chain.run(number, steps), number + steps)
    return (time.perf_counter() - began) * 1000


@contextlib.contextmanager
def program(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    with child(
        [sys.executable, PROGRAM, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        yield process
        process.communicate()
        check(process.returncode, 0)


def wait_until_ready(process: subprocess.Popen[bytes]) -> None:
    assert process.stdout
    check(b"ready\n" in process.stdout, True)  # reads up to that line


async def client_calls(bench: Bench) -> None:
    awaited = await typical(lambda: timed(chain.run.aio(0, 1), 1))
    bench.report("a one-step run, through .aio", awaited, "ms")
    blocking = await asyncio.to_thread(lambda: median(run_blocking(number, 1) for number in range(500)))
    bench.report("a one-step run, blocking", blocking, "ms")
    run = await chain.start.aio(0, 1)
    await run.result.aio()
    bench.report("a run's status", await typical(lambda: timed(run.status.aio(), "completed")), "ms")
    await bench.round_trip()


async def client_threads(bench: Bench) -> None:
    with ThreadPoolExecutor(16) as threads:

        async def cost(runs: int) -> float:
            return await elapsed_ms(asyncio.to_thread(list, threads.map(run_blocking, range(runs)))) / runs

        await bench.scaling("a five-step run, one of {} from 16 threads", cost, 1600)


async def client_processes(bench: Bench) -> None:
    check(await chain.run.aio(0, 1), 1)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(program(bench.store)) for _ in range(4)]

        async def all_ready() -> None:
            await asyncio.gather(*(asyncio.to_thread(wait_until_ready, client) for client in clients))

        async def cost(runs: int) -> float:
            for client in clients:
                assert client.stdin
                client.stdin.write(b"%d\n" % (runs // len(clients)))
                client.stdin.flush()
            return await elapsed_ms(all_ready()) / runs

        await all_ready()
        await bench.scaling("a five-step run, one of {} from 4 processes", cost, 400)


async def command_line(bench: Bench) -> None:
    async def call(*words: str) -> float:
        command = [str(Path(sys.executable).with_name("forerun")), *words, "--store", bench.store]
        return await elapsed_ms(asyncio.to_thread(subprocess.check_output, command))

    run = await chain.start.aio(0, 300)
    check(await run.result.aio(), 300)
    bench.report("forerun ls", await typical(lambda: call("ls")), "ms")
    bench.report("forerun show, 300 steps", await typical(lambda: call("show", run.id)), "ms")
    bench.report("forerun history, 300 steps", await typical(lambda: call("history", run.id, "--json")), "ms")


async def cold_start(bench: Bench) -> None:
    def seconds_to_ready(*arguments: str) -> float:
        began = time.perf_counter()
        with program(*arguments) as process:
            wait_until_ready(process)
            return time.perf_counter() - began

    fr.shutdown()
    stores = [f"sqlite:///{bench.folder}/cold{turn}.db" for turn in range(10)]
    pairs = [(seconds_to_ready(), seconds_to_ready(store)) for store in stores]
    bare, first_result = (mean(column) for column in zip(*pairs, strict=True))
    bench.report("a new program, to a bare Ray", bare, "s")
    bench.report("a new program, to its first result", first_result, "s")
    bench.report("the difference", first_result - bare, "s", most=2)
