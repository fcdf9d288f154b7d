"""Which steps start before the results that they rest on are committed."""

import pytest
from msgspec.structs import replace

import forerun as fr
from forerun.storage.log import lifecycle
from forerun.workflows.define.steps import running_step


async def is_early():
    return running_step.get().ahead


ordinary, speculative, barrier = (
    fr.step(is_early),
    fr.step(speculative=True)(is_early),
    fr.step(barrier=True)(is_early),
)


@fr.workflow
async def each_kind():
    return [await step() for step in (barrier, ordinary, speculative, barrier, ordinary, ordinary)]


@fr.workflow
async def parent():
    return await each_kind()


SAFE, VOUCHED = [False, False, True, False, False, False], [False, False, True, False, False, True]


def test_by_default_only_a_speculative_step_starts_early(local):
    assert each_kind.run() == parent.run() == SAFE


def test_an_explicit_depth_vouches_for_the_run_and_its_children(local):
    assert each_kind.options(run_ahead=2).run() == parent.options(run_ahead=2).run() == VOUCHED
    assert each_kind.options(run_ahead=0).run() == [False] * 6


def test_a_deployment_can_set_the_depth(monkeypatch):
    monkeypatch.setenv("FORERUN_RUN_AHEAD", "2")
    with fr.testing.local():
        assert each_kind.run() == VOUCHED
    with fr.testing.local(run_ahead=0):
        assert each_kind.run() == [False] * 6
    monkeypatch.setenv("FORERUN_RUN_AHEAD", "two")
    with pytest.raises(fr.InvalidInput, match=r"FORERUN_RUN_AHEAD .* 'two'"):
        fr.init()


def test_the_depth_that_format_1_stored_by_default_vouches_for_nothing(local, monkeypatch):
    def start_as_in_format_1(tx, request, parent=None, start=lifecycle.start):
        return start(tx, replace(request, options=replace(request.options, run_ahead=2)), parent)

    monkeypatch.setattr(lifecycle, "start", start_as_in_format_1)
    assert each_kind.run() == SAFE


def test_a_speculative_step_may_turn_retries_off_but_is_no_barrier():
    assert not fr.step(speculative=True, retry=fr.Retry(attempts=1))(is_early).barrier
    with pytest.raises(fr.DefinitionError, match="speculative or a barrier"):
        fr.step(speculative=True, barrier=True)(is_early)


@pytest.mark.parametrize("on_thread", [False, True])
def test_a_speculative_steps_calls_wait_for_the_commit(local, on_thread):
    def look():
        return [step.status for step in fr.get_run(fr.run_id()).steps()][:1]

    async def look_on_the_loop():
        return look()

    step = fr.step(speculative=True)(look if on_thread else look_on_the_loop)

    @fr.workflow
    async def flow():
        await speculative()
        return await step()

    assert flow.run() == ["completed"]
