"""`on_failure` starts once, with the commit that fails or stalls a run, and never in a loop."""

import asyncio
import random
from contextlib import suppress

import pytest
from store_kit import append, claims, post, send, start, step

import forerun as fr
from forerun.errors import StoreUnavailable
from forerun.storage.admin import browse, lease
from forerun.storage.codec.exceptions import capture
from forerun.storage.log.log import Log
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Evict, Hello, Park
from forerun.storage.model.requests import Handler, Options

HANDLER = Handler("app:alert", Options())
FAILED = ev.Failed(1.0, capture(ValueError("no")))
STALL = Park("stalled", "it diverged", force=True)


@fr.workflow(queue=fr.Queue("alerts", concurrency=1), attributes={"kind": "alert"})
async def alert(run_id: str):
    info = await (await fr.get_run.aio(run_id)).info.aio()
    return info.id, info.workflow, info.status, info.detail


@fr.step(retry=fr.Retry(attempts=2))
def pay():
    raise ValueError("declined")


@fr.workflow(on_failure=alert)
async def order(fails=True):
    await asyncio.sleep(5)
    if fails:
        await pay()


def handlers_of(local, run):
    local.skip(3600)
    return [each for each in fr.list_runs(parent=run) if each.id.startswith("on_failure-")]


def test_the_handler_gets_the_id_and_keeps_its_own_options(local):
    run = order.options(id="é" * 127).start()
    (handler,) = handlers_of(local, run)
    assert handler.result() == (run.id, "order", "failed", "ValueError: declined")
    assert (handler.info().queue, handler.attributes()) == ("alerts", {"kind": "alert"})
    order.options(id=run.id).start()
    assert handlers_of(local, run) == [handler]
    run.delete()
    assert fr.list_runs() == []


def test_no_other_ending_starts_it(local):
    done, cancelled, killed = order.start(False), order.start(), order.start()
    cancelled.cancel()
    killed.kill()
    without = order.options(on_failure=None).start()
    assert [handlers_of(local, run) for run in (done, cancelled, killed, without)] == [[]] * 4


def test_children_and_scheduled_runs_have_their_own(local):
    @fr.workflow
    async def parent():
        with suppress(ValueError):
            await order.options(id="child")()

    parent.run()
    assert len(handlers_of(local, "child")) == 1
    order.cron("@daily").start()
    local.skip(86_400 + 60)
    assert fr.count_runs(workflow=alert)["completed"] == fr.count_runs(workflow=order)["failed"] >= 2


def test_a_failure_after_a_person_s_repair_is_another_failure(local):
    @fr.workflow
    async def page(run_id):
        return "paged"

    run = order.start()
    assert len(handlers_of(local, run)) == 1
    run.retry()
    assert len(handlers_of(local, run)) == 2
    (handler,) = handlers_of(local, run.fork(workflow=order.options(on_failure=page)))
    assert handler.result() == "paged"


@pytest.mark.parametrize("how", ["raise", "retry", "fork", "child", "start", "start in a step", "nested"])
def test_a_handler_can_t_cause_a_loop(local, how):
    @fr.workflow
    async def wrapper():
        await failing()()

    @fr.step
    def repair(run_id):
        run = fr.get_run(run_id)
        {"retry": run.retry, "fork": run.fork, "nested": wrapper.start}.get(how, failing().start)()

    @fr.workflow(on_failure=alert)
    async def handle(run_id):
        if how == "raise":
            raise KeyError(run_id)
        await {"child": failing(), "start": failing().start.aio}.get(how, lambda: repair(run_id))()

    def failing():
        return order.options(on_failure=handle)

    failing().start()
    local.skip(600)
    assert len(fr.list_runs(workflow=handle)) == 1 and not fr.list_runs(workflow=alert)
    tries = sum(isinstance(each, ev.Retried) for run in fr.list_runs() for each in run.history())
    assert tries + fr.count_runs(workflow=order)["failed"] == (1 if how == "raise" else 2)


def test_a_wrong_handler_is_refused_where_it_is_given():
    @fr.workflow
    async def takes_two(run_id, error):
        pass

    for wrong, error in ((pay, "must be a workflow"), (alert.options(id="x"), "can't have `id`")):
        with pytest.raises(fr.InvalidInput, match=error):
            order.options(on_failure=wrong)
    with pytest.raises(fr.DefinitionError, match=r"takes_two\(run_id\).*'error'"):
        order.options(on_failure=takes_two)


def handlers(store):
    return len(browse.find_runs(store, workflow="alert"))


def claim_of(mail):
    return next(each for each in mail if each.run_id == "r" and hasattr(each, "workflow"))


def test_a_stall_is_handled_again_only_after_progress(store):
    log = Log(store)
    (claim,) = claims(log, start("r", on_failure=HANDLER))
    for events, leave, expected in (
        ([], STALL, 1),
        ([], STALL, 1),
        ([step()], STALL, 2),
        ([FAILED], None, 3),
    ):
        post(log, "holder", append(claim, *events, leave=leave, progress=bool(events)))
        assert handlers(store) == expected
        if leave:
            store.perform([send("r")])
            claim = claim_of(post(log, "holder", sweep=True))


def test_a_stall_that_no_holder_reports_is_handled_once_over_restarts(store):
    log = Log(store)
    claims(log, start("r", on_failure=HANDLER))
    for engine in ("first", "second"):
        post(log, "supervisor", Evict("holder", culprit="r", remedy="stall", reason="it never yields"))
        assert (browse.find_runs(store, "stalled")[0].id, handlers(store)) == ("r", 1)
        assert lease.acquire(store, lease.Lease(engine, lease.Owner("elsewhere", 1, 0.0), False), 0.0)
        claim_of(post(log := Log(store), "holder", Hello("v1/alone/0", 10, {}), sweep=True))


def test_a_run_whose_row_is_damaged_is_handled_once(store):
    log = Log(store)
    (claim,) = claims(log, start("r", on_failure=HANDLER))
    post(log, "holder", append(claim, leave=Park("waiting", "", 1.0, force=True)))
    store.transact(lambda tx: tx.db.update("runs", ("state",), [(b"damaged", "r")]))
    for _ in range(2):
        post(log, "holder", sweep=True)
        assert handlers(store) == 1
        store.perform([send("r")])


def test_the_handler_exists_exactly_when_the_failure_does_whichever_commits_are_lost(store, monkeypatch):
    dice, commit = random.Random(0), store.db.commit

    def unreliable():
        if (luck := dice.randrange(3)) > 0:
            commit()
        if luck < 2:
            raise StoreUnavailable("the connection was lost")

    held = claims(Log(store), *(start(f"r{index}", on_failure=HANDLER) for index in range(12)))
    monkeypatch.setattr(store.db, "commit", unreliable)
    for claim in dice.choices(held, k=60):
        with suppress(StoreUnavailable):
            post(Log(store), "holder", append(claim, FAILED))
        parents = sorted(run.parent for run in browse.find_runs(store, workflow="alert"))
        assert parents == sorted(run.id for run in browse.find_runs(store, "failed"))
    assert len(parents) > 6
