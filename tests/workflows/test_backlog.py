"""Unread messages: carried across `continue_as_new` in order and without copying, and shown at the end."""

import asyncio
import json
import random
from types import SimpleNamespace

import pytest
import web_kit as kit

import forerun as fr
from forerun.cli import layout
from forerun.cli.hints import Hints
from forerun.storage.admin import pruning
from forerun.storage.model import events as ev
from forerun.views import export, reports
from forerun.workflows.vm import backlog


@fr.workflow
async def worker(done: int = 0) -> int:
    """Each order is how many messages to read in one log, from both mailboxes, oldest first."""
    hooks = fr.hook("a"), fr.hook("b", token="b")
    while (count := await fr.hook("order")) is not None:
        for _ in range(count):
            reads = [asyncio.ensure_future(each) for each in hooks]
            first, others = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            for each in others:
                each.cancel()
            assert int(first.pop().result()[:6]) == done
            done += 1
        fr.continue_as_new(done)
    return done


def feed(run, numbers, size=6):
    for number in numbers:
        run.send("a", f"{number:06}".ljust(size))


def stored_bytes(local):
    store = local.access.open()
    return sum(
        store.query(f"SELECT sum(length(data)) FROM {each}")[0][0] or 0 for each in ("log", "blob_parts")
    )


@pytest.mark.parametrize("seed", range(6))
def test_order_holds_however_messages_and_logs_interleave(local, monkeypatch, seed):
    monkeypatch.setattr(backlog, "_COPIED_MESSAGES", 2)
    monkeypatch.setattr(backlog, "_PAGE_MESSAGES", 3)
    rng, run, sent, read = random.Random(seed), worker.start(), 0, 0
    for _ in range(30):
        local.skip()
        for _ in range(rng.choice([0, 1, 2, 9])):
            rng.choice([lambda text: run.send("a", text), lambda text: fr.send("b", text)])(f"{sent:06}")
            sent += 1
        run.send("order", count := min(rng.choice([0, 1, 2, 7]), sent - read))
        read += count
    run.send("order", None)
    assert run.result() == read
    assert [int(value) for _, value in run.unread()] == list(range(read, sent))


@pytest.mark.parametrize("arriving", [0, 2])
def test_a_backlog_is_not_copied_at_each_new_log(local, monkeypatch, arriving):
    fetched, fetch = [], local.transport._blobs.fetch
    monkeypatch.setattr(local.transport._blobs, "fetch", lambda key: fetched.append(key) or fetch(key))
    run, count = worker.start(), 150
    feed(run, range(count), size=2000)
    for turn in range(count):
        feed(run, range(count + turn * arriving, count + (turn + 1) * arriving), size=2000)
        run.send("order", 1)
        local.skip()
    assert run.status() == "waiting"
    assert stored_bytes(local) < 5 * 2000 * count * (1 + arriving)
    assert len(fetched) < 3 * count  # a page for each log, and one for the kit's replay of it


def test_a_backlog_survives_export_fork_and_pruning(local_on_each_database, monkeypatch):
    local = local_on_each_database
    monkeypatch.setattr(backlog, "_PAGE_MESSAGES", 5)
    monkeypatch.setattr(pruning, "GRACE_SECONDS", -1)
    run = worker.start()
    feed(run, range(38))
    feed(run, [38], size=300_000)
    run.send("order", 1)
    local.skip()
    feed(run, range(39, 60))
    for count in (10, 10):
        run.send("order", count)
    local.skip(10)
    assert fr.prune(older_than=1).values == 4
    assert fr.prune(older_than=1).values == 0
    run.send("order", 39)
    run.kill()
    exported = json.loads(json.dumps(local.access.call(export.export, run.id)))
    fork = run.fork()
    local.skip(10)
    assert fr.prune(older_than=1).runs == 1
    fork.send("order", None)
    assert fork.result() == 60
    fr.testing.replay(worker, exported)


def test_an_export_has_the_pages_that_its_log_reads(local):
    @fr.workflow
    async def drains(again: bool):
        if again:
            await fr.hook("go")
            fr.continue_as_new(False)
        return [len(await fr.hook("a")) for _ in range(2)]

    run = drains.start(True)
    feed(run, [0], size=300_000)
    feed(run, [1], size=9000)
    run.send("go", None)
    assert run.result() == [300_000, 9000]
    fr.testing.replay(drains, json.loads(json.dumps(local.access.call(export.export, run.id))))


@pytest.mark.parametrize("disposed", [False, True])
def test_a_generated_token_s_messages_go_on_under_the_name_unless_it_was_disposed(local, disposed):
    @fr.workflow
    async def inbox(seen: list[str]) -> list[str]:
        mail = fr.hook("mail", str)
        if seen:
            return [*seen, await mail, await mail]
        fr.set_attributes(token=mail.token)
        await fr.hook("go")
        first = await mail
        if disposed:
            mail.dispose()
        return fr.continue_as_new([first])

    run = inbox.start([])
    local.skip()
    for text in "ab":
        fr.send(run.attributes()["token"], text)
    for name, text in [("mail", "c"), ("mail", "d"), ("go", None)]:
        run.send(name, text)
    assert (run.result(), run.unread()) == (
        (["a", "c", "d"], [("mail", "b")]) if disposed else (["a", "b", "c"], [("mail", "d")])
    )


@pytest.mark.parametrize("ending", ["complete", "fail", "cancel", "kill"])
def test_a_run_that_ends_shows_what_it_did_not_read(local, ending):
    @fr.workflow
    async def reads_one():
        await fr.hook("a")
        assert await fr.hook("end") == "complete"

    run = reads_one.start()
    feed(run, range(25))
    local.skip()
    run.send("end", ending) if ending in ("complete", "fail") else getattr(run, ending)()
    local.skip()
    assert run.unread() == [("a", f"{number:06}") for number in range(1, 25)]
    with kit.serving() as url, kit.http(url) as api:
        shown = api.get(f"/api/runs/{run.id}").json()
    assert (shown["unread_count"], len(shown["unread"])) == (24, reports.UNREAD_SHOWN)
    text = layout.detail(shown, Hints(None), whole=False)
    assert "Unread messages (24" in text and '"000001"' in text.partition("Unread")[2]


def test_pruning_keeps_the_pages_of_a_retried_run_with_many_mailboxes(local, monkeypatch):
    count = 140  # A retry's log then needs a second entry for its backlogs.

    @fr.workflow
    async def reader(first=True):
        await fr.hook("go")
        if first:
            fr.continue_as_new(False)
        return [await fr.hook(f"m{index}") for index in range(count)]

    monkeypatch.setattr(pruning, "GRACE_SECONDS", -1)
    run = reader.start()
    for index in range(count):
        run.send(f"m{index}", index)
    run.send("go", None)
    local.skip(10)
    run.kill()
    run.retry()
    local.skip(10)
    fr.prune(older_than=1)
    run.send("go", None)
    assert run.result() == list(range(count))


def test_a_page_that_cannot_be_fetched_leaves_the_count_as_it_was():
    pages = {"first": ev.pack(ev.Page([(n, ev.Message(0, "a", "", b"")) for n in (1, 2)], "lost"))}
    vm = SimpleNamespace(blob_store=SimpleNamespace(fetch=pages.__getitem__))
    carried = backlog.Carried(vm, ev.Backlog(0, "a", "", 3, 3, "first", 0, ""))
    carried.load()
    carried.loaded.clear()
    with pytest.raises(KeyError):
        carried.load()
    assert len(carried) == 1
