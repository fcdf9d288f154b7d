"""The clients. Each keeps a receipt for what it was told is stored, and never makes that write again."""

import asyncio
import random
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from chaos_flows import REPAIRED, UNMENDED
from redeploy import SecondProgram

import forerun as fr

MESSAGES = ["one", "two", "three", "end"]


@dataclass
class Receipt:
    id: str
    workflow: Any
    args: tuple[Any, ...]
    pause: float  # before each message, answer or cancel
    by_second_program: bool = False
    started: bool = False
    sent: list[str] = field(default_factory=list)
    suspension: str = ""
    answer: str = ""
    cancelled: bool = False
    upgrade_asked_at: float = 0.0
    upgrade_stored_at: float = 0.0
    has_failed: bool = False
    repaired_as: str = ""  # This is its own id after a retry, or else its fork's.
    chunks: list[Any] = field(default_factory=list)
    result: list[str] | None = None
    error: str = ""

    @property
    def is_settled(self) -> bool:
        return self.result is not None or bool(self.error)


class Callers:
    def __init__(self, dice: random.Random, second: SecondProgram) -> None:
        self.receipts: list[Receipt] = []
        self._dice, self._second = dice, second
        self._calls: list[Future[None]] = []
        self.resume()

    def start(self, id: str, workflow: Any, *args: Any, by_second_program: bool = False) -> Receipt:
        self.receipts.append(
            receipt := Receipt(id, workflow, args, self._dice.uniform(0, 2), by_second_program)
        )
        self._follow(receipt)
        return receipt

    def pause(self) -> None:
        """Abandons the open calls, whose outcomes stay unknown."""
        if not self._is_running:  # A fault that fails while the callers are paused is followed by clean-up.
            return
        self._is_running = False
        for call in self._calls:
            call.cancel()
        self._calls.clear()

        async def settle() -> None:
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
            await self._loop.shutdown_default_executor()

        asyncio.run_coroutine_threadsafe(settle(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def resume(self) -> None:
        self._is_running = True
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        for receipt in self.receipts:
            if not receipt.is_settled:
                self._follow(receipt)

    def _follow(self, receipt: Receipt) -> None:
        self._calls.append(asyncio.run_coroutine_threadsafe(_persist(receipt, self._second), self._loop))


async def _persist(receipt: Receipt, second: SecondProgram) -> None:
    while not receipt.is_settled:
        try:
            await _converse(receipt, second)
        except fr.StoreUnavailable:
            await asyncio.sleep(0.5)
        except Exception as error:
            receipt.error = f"{type(error).__name__}: {error}"


async def _converse(receipt: Receipt, second: SecondProgram) -> None:
    name = receipt.workflow.name
    if not receipt.started:
        if receipt.by_second_program:
            await second.start(name, receipt.id, *receipt.args)
        else:
            await receipt.workflow.options(id=receipt.id).start.aio(*receipt.args)
        receipt.started = True
    run = await fr.get_run.aio(receipt.id)
    if receipt.workflow in REPAIRED:
        run = await _repair(receipt, run)
    while name == "upgraded" and not receipt.upgrade_stored_at:
        await asyncio.sleep(receipt.pause)
        receipt.upgrade_asked_at = receipt.upgrade_asked_at or time.time()
        with suppress(fr.RunConflict):  # The run kept moving while its log was checked.
            await second.upgrade(name, run.id)
            receipt.upgrade_stored_at = time.time()
    if name == "mailbox":
        for message in MESSAGES[len(receipt.sent) :]:
            await asyncio.sleep(receipt.pause)
            try:
                await run.send.aio("inbox", message, key=message)
            except fr.RunEnded:
                if message != "end":  # that one may have been stored by an abandoned call
                    raise
            receipt.sent.append(message)
    if name in ("approval", "withdrawn", "upgraded"):
        receipt.suspension = receipt.suspension or (await run.next_suspension.aio()).id
    if name == "withdrawn" and not receipt.cancelled:
        await asyncio.sleep(receipt.pause)
        await run.cancel.aio()
        receipt.cancelled = True
    if name in ("approval", "upgraded") and not receipt.answer:
        await asyncio.sleep(receipt.pause)
        await run.answer.aio(receipt.suspension, f"yes to {run.id}")
        receipt.answer = f"yes to {run.id}"
    if name == "streamed":
        async for chunk in run.stream(start=len(receipt.chunks)):
            receipt.chunks.append(chunk)
    receipt.result = await run.result.aio()


async def _repair(receipt: Receipt, run: "fr.Run[Any]") -> "fr.Run[Any]":
    """Waits for its failure, mends the cause, and returns the run that goes on."""
    if not receipt.has_failed:
        try:
            await run.result.aio()
            raise AssertionError("it completed before it was mended")
        except fr.RunFailed as failure:
            if UNMENDED not in str(failure):  # A repair would hide any other cause.
                raise
        receipt.has_failed = True
        Path(receipt.args[0], f"mended-{run.id}").touch()
    if not receipt.repaired_as:
        await asyncio.sleep(receipt.pause)
        # Each repair is made twice at once, as by a double click, and must act once.
        if receipt.workflow.name == "retried":
            await asyncio.gather(run.retry.aio(), run.retry.aio())
            receipt.repaired_as = run.id
        else:
            forks = await asyncio.gather(*(run.fork.aio(id=f"{run.id}-fork") for _ in range(2)))
            receipt.repaired_as = forks[0].id
    return await fr.get_run.aio(receipt.repaired_as)
