"""Workflows that misbehave on a shared actor, and the neighbours that must not suffer for it."""

import asyncio
import os
import secrets
import sys
import threading
import time

from harness import gate, mark

import forerun as fr

ONCE = fr.Retry(attempts=1)


def block(folder):
    mark(folder / "blocking", os.getpid())
    while not (folder / "unblock").exists():
        time.sleep(0.01)


async def _pay(folder):
    mark(folder / "payments", fr.run_id(), os.getpid())
    await gate(folder / "go")
    return "paid"


@fr.step(retry=ONCE)
async def pay_once(folder):
    return await _pay(folder)


@fr.step(barrier=True)
def pay_on_a_thread(folder):
    return asyncio.run(_pay(folder))


@fr.step
async def pay_plainly(folder):
    return await _pay(folder)


@fr.workflow
async def checkout(folder, how):
    return await {"once": pay_once, "thread": pay_on_a_thread, "plain": pay_plainly}[how](folder)


@fr.step
async def blocks(folder):
    block(folder)


@fr.step(timeout=0.2, retry=ONCE)
async def blocks_in_a_subtask(folder):
    async def tool():
        block(folder)

    await asyncio.gather(tool())


@fr.step(retry=ONCE)
async def exits_in_a_subtask(folder):
    async def tool():
        sys.exit(2)

    await asyncio.gather(tool())


@fr.workflow
async def culprit(folder, how):
    await {"block": blocks, "subtask": blocks_in_a_subtask, "exit": exits_in_a_subtask}[how](folder)


@fr.step
async def pid():
    return os.getpid()


@fr.workflow
async def where():
    return await pid()


@fr.workflow
async def spinner():
    await pid()
    while True:
        try:
            sum(range(100))
        except Exception:
            continue


@fr.step(timeout=0.01, retry=ONCE)
def hangs():
    threading.Event().wait()


@fr.workflow
async def leaker(threads):
    first = await pid()
    errors = await asyncio.gather(*(hangs() for _ in range(threads)), return_exceptions=True)
    return first, {type(error).__name__ for error in errors}


@fr.step
async def draft():
    return secrets.token_hex(8)


@fr.step(speculative=True)
async def early_draft():
    return secrets.token_hex(8)


@fr.step
async def publish(folder, text):
    """The first call dies at the worst moment: its effect has happened, and nothing more is committed."""
    mark(folder / "published", fr.step_info().idempotency_key, text)
    if not (folder / "died").exists():
        (folder / "died").touch()
        os._exit(1)


@fr.workflow
async def author(folder, early):
    await pid()
    text = await (early_draft() if early else draft())
    await publish(folder, text)
    return text


@fr.step(speculative=True)
async def blocks_early(folder):
    block(folder)


@fr.workflow
async def effect_then_block(folder):
    await draft()
    await blocks_early(folder)


@fr.step(speculative=True, num_cpus=1)
def remote_sender(folder, run, text):
    mark(folder / "sending", text)
    run.send("inbox", text)


@fr.step(speculative=True)
async def inline_sender(folder, run, text):
    mark(folder / "sending", text)
    await run.send.aio("inbox", text)


@fr.step
async def held_draft(folder):
    mark(folder / "drafting", os.getpid())
    await gate(folder / "go")
    return secrets.token_hex(8)


@fr.workflow
async def sender(folder, run, remote):
    text = await held_draft(folder)
    await (remote_sender if remote else inline_sender)(folder, run, text)
    return text


@fr.workflow
async def receiver():
    inbox, got = fr.hook("inbox"), []
    while (text := await inbox) != "end":
        got.append(text)
    return got
