"""What keeps a holder's memory small: few claims in flight, and VMs that are freed once they are closed."""

import gc
import weakref

import pytest
from harness import Program, script
from store_kit import append, claims, post, start, step

import forerun as fr
from forerun.storage.admin import queries
from forerun.storage.db.database import Contended
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import placement
from forerun.storage.log.log import Log
from forerun.storage.model.messages import Claim
from forerun.workflows.vm.core import current_vm

BOUND = 5
vms = []


@pytest.fixture
def log(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_CLAIMS_IN_FLIGHT", BOUND)
    return Log(connect(f"sqlite:///{tmp_path}/forerun.db"))


def answer(log, held):
    mail = post(log, "holder", *(append(claim, step()) for claim in held))
    return [each for each in mail if isinstance(each, Claim)]


def test_a_burst_reaches_a_holder_as_fast_as_it_answers(log):
    first = claims(log, *(start(f"run{index}") for index in range(12)))
    assert len(first) == BOUND and queries.loads(log.store) == ({"holder": BOUND}, {"v1": 7})
    assert log.next_due() is None and not post(log, "holder", sweep=True)
    second = answer(log, first[:2])
    third = answer(log, first[2:] + second)
    assert (len(second), len(third)) == (2, BOUND)
    assert len({claim.run_id for claim in first + second + third}) == 12


def test_a_commit_that_is_run_again_counts_its_claims_once(log, monkeypatch):
    first = claims(log, *(start(f"run{index}") for index in range(12)))
    flush, races = Transaction.flush, [Contended()]

    def lose_once(tx):
        if races:
            raise races.pop()
        flush(tx)

    monkeypatch.setattr(Transaction, "flush", lose_once)
    second = answer(log, first[:2])
    assert not races and len(second) == 2
    assert log.placement.seats["holder"].unheard == {claim.run_id for claim in first[2:] + second}
    assert queries.loads(log.store) == ({"holder": 7}, {"v1": 5})


@fr.step
async def echo(value):
    return value


@fr.workflow
async def remembered():
    vms.append(weakref.ref(current_vm()))
    await fr.sleep(1)
    return [await echo(index) for index in range(3)]


def test_a_closed_vm_is_freed_without_the_collector(local):
    vms.clear()
    gc.disable()
    try:
        for _ in range(3):
            assert remembered.run() == [0, 1, 2]
        # The engine's thread may still be leaving the last run.
        assert len(vms) >= 3 and not any(vm() for vm in vms[: len(vms) // 3 * 2])
    finally:
        gc.enable()


TRACED = """
    import time

    from store_kit import post, start

    from forerun.actors.telemetry.spans import Tracing
    from forerun.storage.log.log import Log
    from forerun.storage.log.store import open_store
    from forerun.workflows.holder.holder import Holder, Observer

    class Traced(Observer):
        def began(self, hold):
            tracing.began(hold)

        def ended(self, hold, fenced):
            tracing.ended(hold, "stalled")

    def missing(reference):
        raise ImportError("no such workflow")

    tracing, log = Tracing({}), Log(open_store("sqlite:///forerun.db"))
    holder = Holder(None, None, time.time, lambda: None, observer=Traced(), body_of=missing)
    log.store.perform([start("a")])
    holder.receive(post(log, "holder", *holder.hello("v1", 1), sweep=True))
    holder.advance()
    holder.receive(post(log, "holder", *holder.take()))
    tracing.flush(30)
"""


def test_a_hold_whose_vm_was_closed_early_still_gets_its_span(tmp_path):
    with Program(tmp_path, script(tmp_path, TRACED, "traced.py"), OTEL_TRACES_EXPORTER="console") as program:
        assert '"name": "hold flow"' in program.output() and "no such workflow" in program.out
