"""The lines that the engine logs about runs, and the rations of the dashboard's task names."""

import logging

import pytest
from store_kit import append, claims, post, start

import forerun as fr
from forerun.actors.telemetry.markers import Ration
from forerun.actors.telemetry.notices import as_task_error, in_words
from forerun.storage.admin import lease
from forerun.storage.codec.exceptions import capture
from forerun.storage.log.log import Log
from forerun.storage.model.messages import Evict, Hello, Park
from forerun.storage.model.notices import Notice
from forerun.workflows.vm.output import Origin, RecordLabeller, served_origin


@fr.step(retry=fr.Retry(attempts=2, delay=3))
def pay():
    raise ValueError("100% declined")


@fr.workflow
async def order():
    await pay()


def test_a_retry_and_a_failure_each_log_one_record(local, caplog):
    run = order.options(id="o-1").start()
    local.skip(60)
    run.retry()
    local.skip(60)
    records = [each for each in caplog.records if each.name == "forerun"]
    step = "[run 'o-1' step 1] try 1 of pay failed, and the next is in 3.0 s: ValueError: 100% declined"
    failure = "[run 'o-1'] order failed: ValueError: 100% declined"
    lines = [each.getMessage().splitlines()[0] for each in records]
    assert lines == [step, failure, "[run 'o-1'] order is retried, and goes on at local-0", step, failure]
    assert [(each.levelname, each.forerun_run, each.forerun_step) for each in records[:2]] == [
        ("WARNING", "o-1", "1"),
        ("ERROR", "o-1", ""),
    ]
    assert all("in pay\n" in each.getMessage() for each in records[:2])


def test_a_stall_and_each_takeover_are_told_once(store):
    def told(*letters):
        return [in_words(each, False) for each in log.commit(letters, sweep=True).notices]

    log = Log(store)
    claims(log, start("r"), holder="a")
    assert told(("supervisor", Evict("a", strikes=1))) == []
    assert told(("b", Hello("v1", 9, {}))) == [
        "[run 'r'] flow is taken over from a, which was lost, and goes on at b"
    ]
    assert lease.acquire(store, lease.Lease("next", lease.Owner("elsewhere", 1, 0.0), False), 5.0)
    log = Log(store)
    assert "from b, whose engine has ended" in told(("c", Hello("v1", 9, {})))[0]
    (claim,) = claims(log, start("s"), holder="c")
    stall = "c", append(claim, leave=Park("stalled", "Traceback:\n  here\nImportError: no shop", force=True))
    assert told(stall) == [
        "[run 's'] flow is stalled: ImportError: no shop\n  Traceback:\n    here\n  ImportError: no shop"
    ]
    assert told(stall) == post(log, "c", sweep=True) == []


def test_users_text_can_t_forge_a_line_or_leak_a_secret():
    error = ValueError("\x1b[2J\n[run 'other'] x failed at https://me:hunter2@bank.test/ " + "long " * 9999)
    notice = Notice.of_failure("a\nb", "order", capture(error))
    first, *rest = (text := in_words(notice, encrypted=False)).splitlines()
    assert first.startswith("[run 'a\\nb'] order failed: ValueError: \\x1b[2J\\n[run 'other']")
    assert rest and all(line.startswith("  ") for line in rest)
    assert "\x1b" not in text and "hunter2" not in text and len(text) < 10_000
    assert as_task_error(notice, encrypted=False).endswith(first)
    assert in_words(notice, encrypted=True) == (
        "[run 'a\\nb'] order failed: ValueError. The store is encrypted, so see `forerun show`"
    )


@pytest.mark.parametrize(
    ("message", "args", "text"),
    [(KeyError("k"), (), "'k'"), (ValueError("%d%%"), (5,), "5%"), ({"event": 1}, (), "{'event': 1}")],
)
def test_a_message_that_is_not_text_is_labelled_too(message, args, text):
    token = served_origin.set(Origin("5%", "2", "up"))
    record = RecordLabeller(logging.LogRecord, prefix=True)("shop", logging.ERROR, "", 0, message, args, None)
    served_origin.reset(token)
    assert record.getMessage() == f"[run '5%' step 2 candidate up] {text}"
    assert not isinstance(message, dict) or record.msg == message


def test_a_ration_allows_a_burst_and_then_a_trickle():
    now = [0.0]
    ration = Ration(3, 10.0, lambda: now[0])
    for now[0], allowed in ((0.0, 3), (9.0, 0), (11.0, 1), (1e6, 3)):
        assert sum(ration.take() for _ in range(9)) == allowed
