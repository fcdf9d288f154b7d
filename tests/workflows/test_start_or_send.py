"""Start-or-send, and how an id goes on to its next run."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from conversation_kit import GATES, HEARD, at_gate, calling, chat, hear, let_one_pass, user, wait_at_gate
from conversation_kit import fresh_chat as fresh_chat
from harness import until

import forerun as fr
from forerun.client.pending import settle
from forerun.client.transport.through_store import StoreTransport
from forerun.storage.admin import erasure, queries
from forerun.storage.model import events as ev
from forerun.views import reports

pytestmark = pytest.mark.usefixtures("fresh_chat")


@pytest.mark.parametrize("ending", ["bye", "fail", "cancel"])
def test_what_arrives_while_a_run_wraps_up_goes_to_the_next(local_on_each_database, ending):
    user.options(attributes={"plan": "free"}).send("say", f"gate {ending}")
    at_gate()
    run = fr.get_run("user")
    waiter = ThreadPoolExecutor(1).submit(run.result)
    user.send("say", "a")
    run.send("say", "for this run only")
    refused = calling(run.call, "say", "also")
    answered = calling(user.call, "say", "b")
    if ending == "cancel":
        run.cancel()
        until(lambda: any(isinstance(each, ev.CancelDelivered) for each in run.history()))
    let_one_pass()
    assert answered.result() == run.state() == ("a", "b")
    assert isinstance(refused.exception(), fr.RunEnded)

    (ended,) = fr.list_runs(parent="user")
    assert (ended.id, ended.state(), ended.attributes()) == ("user~1", (f"gate {ending}",), {"plan": "free"})
    assert ended.unread() == [("say", "for this run only"), ("say", "also")]
    assert ended.steps()[0].name == "hear"
    if ending == "bye":
        assert waiter.result() == ended.result() == ("gate bye",)
    else:
        assert type(waiter.exception()) is {"fail": fr.RunFailed, "cancel": fr.RunCancelled}[ending]
        with pytest.raises(fr.RepairRefused, match="followed by a new run"):
            ended.retry()

    user.send("say", "bye")
    assert run.result() == ("a", "b", "bye")
    run.delete()
    assert fr.list_runs() == []


def test_an_ended_id_starts_again_and_skips_ids_that_are_taken(local):
    chat.options(id="user~1").start()
    for number in range(3):
        assert user.call("say", f"bye {number}") == (f"bye {number}",)
        fr.get_run("user").result()
    assert [fr.get_run(id).result() for id in ("user~2", "user~3")] == [("bye 0",), ("bye 1",)]
    (fork := fr.get_run("user~2").fork("2")).result()
    assert fork.state() == ("bye 0",)
    long = chat.options(id="é" * 127)
    for _ in range(2):
        long.call("say", "bye")
    assert fr.get_run(fr.list_runs(parent="é" * 127)[0].id).result() == ("bye",)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("step", [None, "2"])
def test_a_fork_of_an_earlier_run_does_not_read_what_that_passed_on(local, count, step):
    @fr.workflow
    async def mended(history: tuple[str, ...] = ()):
        say = fr.hook("say", str, reply=tuple[str, ...])
        await hear((await say).value)
        await wait_at_gate()
        return [each.value for each in await say.close()]

    user.send("say", "gate continue")
    at_gate()
    for word in ("gate fail", *["a"] * count):
        user.send("say", word)
    let_one_pass()
    at_gate()
    user.send("say", "b")
    fr.get_run("user").send("say", "its own")
    GATES[-1].release(2)
    assert user.call("say", "c") == (*["a"] * count, "b", "c")
    left = fr.get_run("user~1").fork(step, workflow=mended).result()
    assert left == ([] if step else ["its own"])


def test_an_earlier_run_is_no_harder_to_delete_for_having_many_before_it(local, monkeypatch):
    monkeypatch.setattr(erasure, "ROWS_A_COMMIT", 20)
    in_parts = []
    monkeypatch.setattr(erasure.Eraser, "_delete_in_parts", lambda _, run: in_parts.append(run.id))
    for _ in range(20):
        user.call("say", "bye")
    fr.get_run("user").delete()
    assert (in_parts, fr.list_runs()) == (["user"], [])


def test_a_kill_leaves_the_messages_to_the_next_sender_and_drops_the_calls(local):
    user.send("say", "gate continue")
    at_gate()
    words = ["gate", *map(str, range(30))]
    for word in words:
        user.send("say", word)
    let_one_pass()
    at_gate()
    refused = calling(user.call, "say", "dropped")
    (run := fr.get_run("user")).kill()
    assert isinstance(refused.exception(), fr.RunEnded) and run.status() == "cancelled"
    assert user.call("say", "again") == (*words[1:], "again")
    assert fr.get_run("user~1").unread() == []


def test_a_kill_does_not_pass_on_a_message_that_a_step_has_acted_on(local):
    @fr.step
    def charge(amount):
        HEARD.append(amount)
        if len(HEARD) == 1:
            fr.get_run("user").kill()

    @fr.workflow
    async def till():
        payments = fr.hook("pay")
        while amount := await payments:
            await charge(amount)

    till.options(id="user").start()
    local.skip(1)  # A step waits for the opening of a hook anyway, so that has to be committed first.
    till.options(id="user").send("pay", 1)
    with pytest.raises(fr.RunCancelled):
        fr.get_run("user").result()
    till.options(id="user").send("pay", 0)
    fr.get_run("user").result()
    assert HEARD == [1]


def test_messages_for_one_run_stay_behind_although_they_share_pages_with_others(local):
    user.send("say", "gate continue")
    at_gate()
    user.send("say", "bye")
    run = fr.get_run("user")
    for number in range(30):
        (user if number % 10 == 0 else run).send("say", str(number))
    refused = calling(run.call, "say", "call")
    answered = calling(user.call, "say", "last")
    let_one_pass()
    assert answered.result() == ("0", "10", "20", "last")
    assert isinstance(refused.exception(), fr.RunEnded)


@pytest.mark.parametrize("road", ["log", "store"])
@pytest.mark.parametrize(
    ("waiter", "past"), [("result", 0), ("result", 2), ("run", 0), ("run", 2), ("run with arguments", 0)]
)
def test_a_resent_wait_stays_with_its_run_however_late_it_arrives(local, waiter, past, road):
    engine, args = local.transport, [("mine",)] if "arguments" in waiter else []
    for _ in range(past):
        user.call("say", "bye")
        fr.get_run("user").result()
    user.send("say", "a") if past else user.start(*args)
    run = fr.get_run("user")
    result = ThreadPoolExecutor(1).submit(run.result if waiter == "result" else lambda: user.run(*args))
    until(lambda: engine._log._waits.by_run)
    (pending,) = engine._pending.values()
    resent = pending.ask()
    engine._loop.call_soon_threadsafe(engine._log.disconnect, "client")
    last = user.call("say", "bye")
    user.call("say", "bye again")
    if road == "store":
        owner = SimpleNamespace(access=local.access, settle=settle, announce_if_needed=list)
        owner.pending_for_store = lambda: [] if pending.outcome else [pending]
        owner.ensure_engine = lambda start=True: True
        StoreTransport(owner)._carry_once()
    else:
        engine._loop.call_soon_threadsafe(engine._mail.append, ("client", resent))
        engine.flush()
    assert result.result(timeout=30) == last
    assert run.result() == ("bye again",)


def test_only_the_first_run_s_own_start_can_be_repeated_once_the_id_has_gone_on(local):
    user.start(("mine",))
    user.call("say", "bye")
    user.call("say", "a")
    assert user.start(("mine",)).state() == ("a",) and user.run(("mine",)) == ("mine", "bye")
    with pytest.raises(fr.RunConflict):
        user.start(("yours",))


@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_wait_for_a_result_outlasts_an_outage_at_its_beginning(local, monkeypatch, is_awaited):
    user.call("say", "bye")
    run, read, errors = fr.get_run("user"), queries.generations, [fr.StoreUnavailable("down")] * 2

    def shaky(*args):
        if errors:
            raise errors.pop()
        return read(*args)

    def result(timeout=None):
        return asyncio.run(run.result.aio(timeout)) if is_awaited else run.result(timeout)

    monkeypatch.setattr(queries, "generations", shaky)
    with pytest.raises(fr.StoreUnavailable):
        result(timeout=0)
    assert result() == ("bye",) and not errors


def test_waits_that_begin_together_are_bound_in_one_read(local, monkeypatch):
    for _ in range(2):
        last = user.call("say", "bye")
        fr.get_run("user").result()
    reads, read = [], queries.generations
    monkeypatch.setattr(queries, "generations", lambda *args: reads.append(args) or read(*args))

    async def wait_for_all():
        waits = [asyncio.create_task(fr.Run(id).result.aio()) for id in ["user", "nobody", *["user"] * 600]]
        await asyncio.sleep(0)
        waits[0].cancel()
        return await asyncio.gather(*waits, return_exceptions=True)

    cancelled, missing, *results = asyncio.run(wait_for_all())
    assert isinstance(cancelled, asyncio.CancelledError) and isinstance(missing, fr.NotFound)
    assert results == [last] * 600 and len(reads) == 1


def test_a_wait_with_a_bad_id_fails_alone(local):
    last = user.call("say", "bye")

    async def wait_for_both():
        return await asyncio.gather(*(fr.Run(id).result.aio() for id in ([], "user")), return_exceptions=True)

    error, result = asyncio.run(wait_for_both())
    assert isinstance(error, fr.InvalidInput) and result == last


@pytest.mark.parametrize("reader", [queries.history, queries.unread_messages, reports.detail])
def test_a_reader_follows_an_id_that_goes_on_while_it_reads(local, monkeypatch, reader):
    user.call("say", "bye")
    read = queries.events_between

    def overtaken(*args):
        monkeypatch.setattr(queries, "events_between", read)
        user.call("say", "bye again")
        return read(*args)

    monkeypatch.setattr(queries, "events_between", overtaken)
    assert local.access.call(reader, "user") == local.access.call(reader, "user")


def test_a_stream_goes_on_across_the_runs_of_an_id(local):
    @fr.step
    async def tell(word):
        await fr.emit(word)

    @fr.workflow
    async def once():
        await tell(await fr.hook("say"))
        await wait_at_gate()

    for word in "abc":
        once.options(id="user").send("say", word)
    reader = iter(fr.get_run("user").stream())
    assert next(reader).value == "a"
    GATES[-1].release(3)
    assert [(each.index, each.value, each.abandoned) for each in reader] == [(1, "b", False), (2, "c", False)]


def test_a_run_that_reads_nothing_is_not_started_again_and_again(local):
    @fr.step
    async def is_ready():
        return GATES[-1].acquire(blocking=False)

    @fr.workflow
    async def picky():
        if not await is_ready():
            raise ValueError
        return [await fr.hook("say"), await fr.hook("say")]

    picky.options(id="user").send("say", 1)
    with pytest.raises(fr.RunFailed):
        (run := fr.get_run("user")).result()
    assert (run.unread(), len(fr.list_runs())) == ([("say", 1)], 1)
    let_one_pass()
    picky.options(id="user").send("say", 2)
    assert run.result() == [1, 2]


def test_a_long_backlog_is_not_copied_from_run_to_run(local):
    user.send("say", "gate bye")
    at_gate()
    words = [f"bye {number} {'x' * 300}" for number in range(150)]
    for word in words:
        user.send("say", word)
    let_one_pass()
    assert user.call("say", "last") == ("last",)
    assert ["gate bye", *words, "last"] == HEARD
    row = local.access.call(queries.get_run, "user")
    assert row.generation == 151 and row.size < 10 * sum(map(len, words))


@pytest.mark.parametrize("ending", ["bye", "continue"])
def test_pruning_an_earlier_run_or_log_erases_its_replies_and_keeps_their_keys(local, ending):
    user.call("say", f"secret {ending}", key="k")
    local.skip(100)
    kept = user.call("say", "later", key="l")
    fr.prune(older_than=50)
    with pytest.raises(fr.NotFound, match="deleted"):
        user.call("say", "again", key="k")
    assert user.call("say", "again", key="l") == kept
    assert (HEARD, len(fr.list_runs())) == ([f"secret {ending}", "later"], 1)


def test_pruning_keeps_a_recent_log_that_lies_before_those_of_earlier_runs(local):
    user.call("say", "old continue")
    local.skip(100)
    kept = user.call("say", "recent continue", key="k")
    for word in ["bye"] * 10 + ["open"]:
        user.call("say", word)
    fr.prune(older_than=50)
    assert user.call("say", "again", key="k") == kept


def test_a_run_that_follows_in_a_queue_leaves_newer_limits_alone(local):
    user.options(queue=fr.Queue("q", concurrency=1)).send("say", "gate bye")
    at_gate()
    answered = calling(user.call, "say", "a")
    other = chat.options(queue=fr.Queue("q", concurrency=2)).start()
    let_one_pass()
    assert (answered.result(timeout=30), other.call("say", "b")) == (("a",), ("b",))


def test_a_failure_s_handler_gets_the_run_that_failed_and_not_the_next(local):
    @fr.workflow
    async def report(run_id: str):
        await hear((run_id, (await (await fr.get_run.aio(run_id)).info.aio()).status))

    user.options(on_failure=report).send("say", "gate fail")
    at_gate()
    user.send("say", "a")
    let_one_pass()
    until(lambda: ("user~1", "failed") in HEARD, 30)


def test_a_damaged_state_is_reported_and_does_not_hold_the_id_up(local):
    user.call("say", "bye")
    local.access.open().query("UPDATE latest SET state = x'00'")
    with pytest.raises(fr.StoreError, match="corrupt"):
        fr.get_run("user").state()
    assert user.call("say", "a") == fr.get_run("user").state() == ("a",)


def test_a_call_with_a_step_takes_two_commits(local):
    @fr.workflow
    async def echo():
        async for request in fr.hook("say", reply=int):
            request.reply(await hear(request.value))

    run = echo.start()
    for number in range(20):
        assert run.call("say", number) == number
    store = local.access.open()
    entries = queries.entries_between(store, run.id, 0, 1000).values()
    assert not [each for each in entries if [type(event) for event in each] == [ev.MessagesRead]]


def test_the_kit_checks_a_run_by_replay_although_its_id_has_gone_on():
    @fr.workflow
    async def unsteady():
        if await fr.hook("say") == "first":
            await hear(len(HEARD))
            await wait_at_gate()

    with pytest.raises(fr.Divergence, match="user~1"), fr.testing.local():
        unsteady.options(id="user").send("say", "first")
        at_gate()
        unsteady.options(id="user").send("say", "second")
        let_one_pass()
        until(lambda: fr.get_run("user").status() == "completed")


def test_start_or_send_refuses_what_it_cannot_start(local):
    @fr.workflow
    async def other(needed: int):
        pass

    with pytest.raises(fr.InvalidInput, match=r"options\(id="):
        chat.send("say", "a")
    with pytest.raises(fr.InvalidArguments, match="needed"):
        other.options(id="user").send("say", "a")
    other.options(id="user").run(1)
    with pytest.raises(fr.RunConflict, match="other"):
        user.send("say", "a")
