"""The short form of the chaos command."""

import json
import math
import subprocess
import sys

import pytest
from paths import ROOT

import forerun as fr

CHAOS = ROOT / "benchmarks/chaos"


@pytest.fixture(autouse=True)
def _chaos_modules(monkeypatch):
    monkeypatch.syspath_prepend(CHAOS)
    monkeypatch.setattr("chaos_flows.STEP_SECONDS", 0.0)


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("postgres_installed")
def test_every_guarantee_holds_under_chaos():
    command = [sys.executable, CHAOS, "--short", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "every guarantee held" in done.stdout


def test_the_judge_notices_a_repeated_step_and_a_lost_start(local, tmp_path):
    from callers import Receipt
    from chaos_flows import queued
    from judge import Effects, Judge

    effects = Effects(tmp_path)
    result = queued.options(id="kept").run(str(tmp_path))
    receipts = [Receipt("kept", queued, (), 0, started=True, result=result)]
    assert list(Judge(effects, receipts, []).faults()) == []

    first = effects.by_run()["kept"][0]
    with (tmp_path / "effects").open("a") as file:
        print(json.dumps(first._replace(mark="again", at=first.at + 60)), file=file)
    receipts.append(Receipt("lost", queued, (), 0, started=True))
    assert list(Judge(effects, receipts, []).faults()) == [
        f"kept: step {first.step} ran again after the execution that was committed",
        "lost: its start was acknowledged and is lost",
    ]


@pytest.mark.parametrize(
    ("grounds", "is_replaced", "fault"),
    [
        (["kept", 0, 1], True, None),
        (["kept", 0, 1, 2], False, "speculative step late3 rested on 3 results that were lost"),
        (["kept", "kept"], True, "a replaced holder started 2 steps, on [0, 0] results that were lost"),
        (
            ["kept", 0, 0, 0],
            True,
            "a replaced holder started 4 steps, on [0, 1, 1, 1] results that were lost",
        ),
    ],
)
def test_the_judge_counts_the_lost_results_that_steps_rest_on(local, tmp_path, grounds, is_replaced, fault):
    """`grounds` has what each uncommitted step was given: a committed result, or that of another of them."""
    from chaos_flows import queued
    from judge import Effects, Judge, Stale

    effects = Effects(tmp_path)
    queued.options(id="a").run(str(tmp_path))
    run = effects.by_run()["a"]
    kept = run[-1]
    for number, ground in enumerate(grounds):
        name, given = f"late{number}", kept.mark if ground == "kept" else f"late{ground}"
        run.append(kept._replace(step=name, kind="speculative", given=given, mark=name, pid=0))
    stale = [Stale(0, 0, math.inf)] * is_replaced
    assert list(Judge(effects, [], stale).faults()) == ([f"a: {fault}"] if fault else [])


def test_the_judge_notices_a_queue_over_its_limit(local, tmp_path):
    from chaos_flows import QUEUE, queued
    from judge import Effects, Judge

    effects = Effects(tmp_path)
    for run in queued.start_many([(str(tmp_path),)] * (QUEUE.concurrency + 1)):
        run.result()
    assert list(Judge(effects, [], []).faults()) == []
    for run in effects.by_run().values():
        run[0] = run[0]._replace(at=0.0)
    assert list(Judge(effects, [], []).faults()) == ["the queue went over its limit"]


@pytest.mark.parametrize(
    ("releases", "upgraded_at", "fault"),
    [
        ([1, 1, 1, 1], 0, None),
        ([1, 1, 2, 2], 0, "it started on release 1, and ran steps of release 2"),
        ([1, 1, 2, 2], 2.5, None),
        ([1, 1, 2, 2], 1.5, None),
        ([1, 1, 2, 2], 3.5, "it started on release 1, and ran steps of release 2"),
        ([1, 1, 1, 2], 1.5, "it ran the releases [1, 1, 1, 2], and the last 3 after its upgrade"),
        ([1, 2, 1, 2], 1.5, "it ran the releases [1, 2, 1, 2], and the last 3 after its upgrade"),
    ],
)
def test_the_judge_notices_steps_of_the_wrong_release(local, tmp_path, releases, upgraded_at, fault):
    """The run's steps begin at the times 1 to 4."""
    from callers import Receipt
    from chaos_flows import offloaded
    from judge import Effects, Judge

    effects = Effects(tmp_path)
    receipt = Receipt("a", offloaded, (), 0, result=offloaded.options(id="a").run(str(tmp_path)))
    receipt.upgrade_asked_at = receipt.upgrade_stored_at = upgraded_at
    run = effects.by_run()["a"]
    run[:] = [each._replace(release=releases[index], at=index + 1) for index, each in enumerate(run)]
    assert list(Judge(effects, [receipt], []).faults()) == ([f"a: {fault}"] if fault else [])


@pytest.mark.parametrize(
    ("error", "faults"),
    [(fr.StepCrashed("died"), []), (OSError("leak"), ["a: step 1 got an error that is not its own: leak"])],
)
def test_the_judge_notices_an_error_that_a_retry_has_hidden(local, tmp_path, monkeypatch, error, faults):
    import chaos_flows
    from judge import Effects, Judge

    def effect_after_an_error(*args, errors=[error], effect=chaos_flows.effect):  # noqa: B006
        if errors:
            raise errors.pop()
        return effect(*args)

    monkeypatch.setattr(chaos_flows, "effect", effect_after_an_error)
    effects = Effects(tmp_path)
    chaos_flows.queued.options(id="a").run(str(tmp_path))
    assert list(Judge(effects, [], []).faults()) == faults


@pytest.mark.parametrize("repair", ["retry", "fork"])
def test_the_judge_notices_a_repair_that_repeats_a_completed_step(local, tmp_path, repair):
    from chaos_flows import retried
    from judge import Effects, Judge

    effects = Effects(tmp_path)
    run = retried.options(id="a").start(str(tmp_path), "a")
    with pytest.raises(fr.RunFailed):
        run.result()
    assert any(fault.startswith("a: stranded: it is failed") for fault in Judge(effects, [], []).faults())

    (tmp_path / "mended-a").touch()
    repaired = getattr(run, repair)() or run
    repaired.result()
    assert list(Judge(effects, [], []).faults()) == []

    first = effects.by_run()["a"][0]
    effects.by_run()[repaired.id].append(first._replace(run=repaired.id, mark="again", at=first.at + 60))
    faults = ["it used an idempotency key of the run that it was forked from"] if repair == "fork" else []
    faults.append(f"step {first.step} ran again after the execution that was committed")
    assert list(Judge(effects, [], []).faults()) == [f"{repaired.id}: {fault}" for fault in faults]


@pytest.mark.parametrize(
    ("repair", "fault"),
    [("retry", "changed its idempotency key"), ("fork", "used an idempotency key of the run that it was")],
)
def test_the_judge_notices_a_repair_with_the_wrong_key(local, tmp_path, repair, fault):
    from chaos_flows import failing_child
    from judge import Effects, Judge

    effects = Effects(tmp_path)
    run = failing_child.options(id="a").start(str(tmp_path), "a")
    with pytest.raises(fr.RunFailed):
        run.result()
    (tmp_path / "mended-a").touch()
    repaired = getattr(run, repair)() or run
    repaired.result()
    failed, again = effects.by_run()["a"][1], effects.by_run()[repaired.id]
    again[-1] = again[-1]._replace(key=failed.key if repair == "fork" else "another")
    (found,) = Judge(effects, [], []).faults()
    assert fault in found
