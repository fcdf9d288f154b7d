"""Calls and replies, start-or-send, and closing a hook."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import until
from pydantic import BaseModel, field_validator

import forerun as fr
from forerun.storage.admin import erasure, queries
from forerun.storage.model import events as ev
from forerun.views import reports

GATES = []  # The last is this test's. A killed run's step may still stand at an earlier one.
HEARD = []


@pytest.fixture(autouse=True)
def _fresh():
    GATES.append(threading.Semaphore(0))
    HEARD.clear()
    yield
    GATES[-1].release(10)


@fr.step
def wait_at_gate():
    HEARD.append("at the gate")
    assert GATES[-1].acquire(timeout=30)


@fr.step
async def hear(value):
    HEARD.append(value)
    return value


def let_one_pass():
    GATES[-1].release()


def at_gate():
    until(lambda: "at the gate" in HEARD)
    HEARD.remove("at the gate")


@fr.workflow
async def chat(history: tuple[str, ...] = ()):
    """Replies with all that this run has heard. Some words tell it what to do next."""
    say = fr.hook("say", str, reply=tuple[str, ...])
    async for request in say:
        history += (await hear(word := request.value),)
        fr.set_state(history)
        if "mute" not in word:
            request.reply(history)
        if "close" in word:
            left = await say.close()
            for each in left:
                each.reply(("too late",))
            history += (f"left {[each.value for each in left]}",)
        if "gate" in word:
            await wait_at_gate()
        if "shut" in word:
            history += (f"left {[each.value for each in await say.close()]}",)
        if "continue" in word:
            fr.continue_as_new(history)
        if "fail" in word:
            raise ValueError("told to")
        if "bye" in word:
            break
    return history


user = chat.options(id="user")


def calling(call, *args, **options):
    """A call that is stored, and whose caller waits on another thread."""
    run = fr.get_run("user")
    before = sum(isinstance(each, ev.Message) for each in run.history())
    future = ThreadPoolExecutor(1).submit(call, *args, **options)
    until(lambda: sum(isinstance(each, ev.Message) for each in run.history()) > before)
    return future


# Calls.


def test_a_call_gets_its_reply_and_a_repeated_key_the_same_one(local_on_each_database):
    run = user.start()
    assert run.call("say", "a", key="1") == run.state() == ("a",)
    assert asyncio.run(run.call.aio("say", "b")) == ("a", "b")
    run.send("say", "bye", key="2")
    run.result()
    assert run.call("say", "other", key="1") == user.call("say", "other", key="1") == ("a",)
    with pytest.raises(fr.RunEnded):
        run.call("say", "c")
    with pytest.raises(fr.InvalidInput, match="sent with no call"):
        run.call("say", "bye", key="2")
    assert HEARD == ["a", "b", "bye"]


def test_a_call_that_timed_out_can_be_repeated_and_callers_with_one_key_share_the_reply(local):
    user.send("say", "gate")
    at_gate()
    with pytest.raises(fr.WaitTimeout, match="key"):
        user.call("say", "a", key="k", timeout=0.05)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(user.call, "say", "a", key="k") for _ in range(3)]
        let_one_pass()
    assert [each.result() for each in calls] == [("gate", "a")] * 3


@pytest.mark.parametrize("ending", ["bye", "fail", "continue"])
def test_a_call_that_was_read_and_left_unanswered_is_refused(local, ending):
    reason = {"bye": "completed", "fail": "ValueError: told to", "continue": "continued as new"}[ending]
    for _ in range(2):
        with pytest.raises(fr.RunEnded, match=reason):
            user.call("say", f"mute {ending}", key="k")
    assert user.call("say", "next")[-1] == "next"
    with pytest.raises(fr.RunEnded, match=reason):
        user.call("say", f"mute {ending}", key="k")
    assert [f"mute {ending}", "next"] == HEARD


def test_a_retried_run_answers_the_call_that_it_failed_on(local):
    @fr.step(retry=fr.Retry(attempts=1))
    async def fragile():
        assert GATES[-1].acquire(blocking=False)

    @fr.workflow
    async def once():
        request = await fr.hook("ask", reply=int)
        await fragile()
        request.reply(7)

    run = once.start()
    with pytest.raises(fr.RunEnded, match="failed"):
        run.call("ask", None, key="k")
    let_one_pass()
    run.retry()
    assert run.call("ask", None, key="k") == 7


class Order(BaseModel):
    count: int

    @field_validator("count")
    @classmethod
    def positive(cls, count):
        if count < 1:
            raise ValueError("it must be positive")
        return count


def test_values_and_replies_are_checked_and_a_refusal_leaves_the_key_free(local):
    @fr.workflow
    async def shop():
        plain = asyncio.ensure_future(fr.hook("plain"))
        async for request in fr.hook("order", Order, reply=Order):
            with pytest.raises(fr.InvalidInput, match="reply type"):
                request.reply({"count": "4"})
            request.reply({"count": request.value.count * 2})
            with pytest.raises(fr.DefinitionError, match="one reply"):
                request.reply(request.value)
            assert not plain.done()

    mine = shop.options(id="shop")
    for wrong in ({"count": "4"}, {"count": "4"}, {"count": 0}):  # The first comes before its hook.
        with pytest.raises(fr.InvalidInput) as refusal:
            mine.call("order", wrong, key="k")
        assert [path for path, _ in refusal.value.faults] == ["$.count"]
    with pytest.raises(fr.InvalidInput, match="no reply type"):
        mine.call("plain", 1)
    assert mine.call("order", {"count": 2}, key="k") == Order(count=4)


def test_large_values_cross_in_both_directions_and_to_the_next_run(local):
    user.send("say", "gate bye")
    at_gate()
    waiting = calling(user.call, "say", large := "x" * 300_000)
    let_one_pass()
    assert waiting.result() == (large,)


def test_workflows_call_and_start_each_other_and_own_nothing_that_they_start(local):
    @fr.workflow
    async def caller():
        first = await user.call.aio("say", "a")
        await user.send.aio("say", "b")
        run = await fr.get_run.aio("user")
        with pytest.raises(fr.RunEnded, match="completed"):
            await run.call.aio("say", "mute bye", key="k")
        with pytest.raises(fr.RunEnded):
            await run.call.aio("say", "mute bye", key="k")
        return first, await asyncio.gather(user.call.aio("say", "c"), user.call.aio("say", "d"))

    run = caller.start()
    assert run.result() == (("a",), [("c",), ("c", "d")])
    run.delete()
    assert fr.get_run("user").state() == ("c", "d")


def test_a_caller_that_is_retried_waits_for_the_same_call(local):
    @fr.workflow
    async def caller():
        return await user.call.aio("say", "a")

    user.send("say", "gate")
    at_gate()
    run = caller.start()
    until(lambda: fr.get_run("user").unread())
    run.kill()
    run.retry()
    let_one_pass()
    assert run.result() == user.call("say", "b")[:-1] == ("gate", "a")


def test_a_replay_that_replies_otherwise_diverges(local):
    def version(reply):
        @fr.workflow
        async def once():
            (await fr.hook("ask", reply=int)).reply(reply)

        return once

    (run := version(1).start()).call("ask", None)
    run.result()
    with pytest.raises(fr.Divergence, match="a reply"):
        fr.testing.replay(version(2), run.history())


# Start-or-send.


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


@pytest.mark.parametrize("waiter", ["result", "run"])
def test_a_wait_for_a_result_stays_with_its_run_across_a_reconnection(local, waiter):
    engine, run = local.transport, user.start()
    result = ThreadPoolExecutor(1).submit(run.result if waiter == "result" else user.run)
    until(lambda: engine._log._waits.by_run)
    user.call("say", "a")
    until(lambda: any(getattr(each.request, "is_told", False) for each in list(engine._pending.values())))
    local.skip(0.1)
    (pending,) = engine._pending.values()
    engine._loop.call_soon_threadsafe(engine._log.disconnect, "client")
    user.call("say", "bye")
    user.call("say", "bye again")
    engine.submit([pending])
    engine.flush()
    assert result.result(timeout=30) == ("a", "bye")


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


# Closing.


def test_close_returns_what_is_unread_also_from_earlier_logs(local):
    run = user.start()
    run.send("say", "gate continue")
    at_gate()
    words = [str(number) for number in range(200)]
    for word in ("shut bye", *words):
        run.send("say", word)
    let_one_pass()
    assert run.result() == ("gate continue", "shut bye", f"left {words}")
    assert run.unread() == []


def test_after_close_a_sender_is_refused_or_gets_the_next_run(local):
    user.send("say", "gate")
    at_gate()
    run = fr.get_run("user")
    run.send("say", "close gate")
    late = calling(run.call, "say", "a")
    let_one_pass()
    assert late.result() == ("too late",)
    at_gate()
    for send in (run.send, run.call):
        with pytest.raises(fr.RunEnded, match="closed its hook 'say'"):
            send("say", "b")
    answered = calling(user.call, "say", "c")
    let_one_pass()
    assert answered.result() == ("c",)
    assert fr.get_run("user~1").result() == ("gate", "close gate", "left ['a']")


def test_close_skips_what_does_not_fit_and_a_new_hook_opens_the_name_again(local):
    @fr.workflow
    async def rounds():
        await fr.hook("go")
        first = fr.hook("number", int)
        left = await first.close(), await first.close()
        await fr.hook("go")
        return left, await fr.hook("number", int)

    run = rounds.start()
    for name, value in [("number", 1), ("number", "no"), ("go", None)]:
        run.send(name, value)
    local.skip(0.1)
    run.kill()
    run.retry()
    with pytest.raises(fr.RunEnded):
        run.send("number", 2)
    run.send("go", None)
    local.skip(0.1)
    run.send("number", 3)
    assert run.result() == (([1], []), 3)
