"""Shipping a fix to runs that are under way."""

import pytest
from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict

import forerun as fr
from forerun.storage.admin import queries
from forerun.storage.model import events as ev
from forerun.views import reports

pytestmark = pytest.mark.usefixtures("local")


@fr.step
async def say(*words, **more):
    if "fail" in words:
        raise fr.RetryableError(retry_after=1000)
    return " ".join(words)


def family(word, first="hello"):
    @fr.workflow
    async def child():
        return await say(first), await fr.hook("go"), word

    @fr.workflow
    async def parent():
        return await child.options(id="child")(), word

    return parent


def test_children_move_with_their_parent_or_none_does(local):
    run = family("old").start()
    local.skip()
    before = run.history()
    with pytest.raises(fr.Divergence, match=r"the run 'child' .*`args\[0\]` differs"):
        run.upgrade(family("new", first="hi"))
    assert run.history() == before
    run.upgrade(family("new"))
    fr.get_run("child").send("go", 1)
    assert run.result() == (("hello", 1, "new"), "new")


def test_runs_that_move_get_the_caller_s_environment(local):
    run = family("old").start()
    local.skip()
    local.transport.environment = "the caller's"
    run.upgrade(family("new"))
    for id in (run.id, "child"):
        assert local.access.call(queries.get_run, id).options.environment == "the caller's"


def test_a_fork_takes_a_failed_child_to_the_new_code():
    def make(divisor):
        @fr.workflow
        async def child():
            return len(await say("four")) // divisor

        @fr.workflow
        async def parent():
            return await child()

        return parent

    run = make(0).start()
    with pytest.raises(fr.RunFailed):
        run.result()
    assert run.fork(workflow=make(2)).result() == 2


def test_only_a_step_that_has_ended_may_have_other_arguments(local):
    def make(word):
        @fr.workflow
        async def flow():
            await say("fail", word=word)

        return flow

    run = make("old").start()
    local.skip()
    with pytest.raises(fr.Divergence, match=r"`word` differs\. It has not ended"):
        run.upgrade(make("new"), check_arguments=False)


def test_a_digest_of_format_1_replays_and_names_no_argument():
    def make(word):
        @fr.workflow
        async def flow():
            await say(word)

        return flow

    run = make("old").start()
    run.result()
    history = [replace(e, digest=e.digest[:8]) if isinstance(e, ev.StepEvent) else e for e in run.history()]
    fr.testing.replay(make("old"), history)
    with pytest.raises(fr.Divergence, match=r"arguments: '\w{16}' in the log"):
        fr.testing.replay(make("new"), history)


def test_a_patch_is_on_for_new_runs_and_may_be_removed_later(local):
    def make(is_new):
        @fr.workflow
        async def flow(rounds):
            said = [await say("new" if is_new() else "old"), await fr.hook("go")]
            said.append(await say("new" if is_new() else "old"))
            if rounds:
                fr.continue_as_new(rounds - 1)
            return said

        return flow

    old, patched, new = make(lambda: False), make(lambda: fr.patched("p")), make(lambda: True)
    runs = old.start(0), old.start(1), patched.start(0)
    local.skip()
    fr.testing.replay(patched, runs[0].history())
    for run in runs:
        run.upgrade(patched)
        run.send("go", 1)
    runs[1].send("go", 1)
    assert [run.result() for run in runs] == [["old", 1, "new"], ["new", 1, "new"], ["new", 1, "new"]]
    fr.testing.replay(new, runs[2].history())
    with pytest.raises(fr.DefinitionError, match="patched"):
        fr.patched("p")


def test_a_hook_s_model_may_gain_an_optional_field(local):
    def make(**more):
        fields = {"__annotations__": {"text": str, "urgent": bool} if more else {"text": str}}
        defaults = {"urgent": False} if more.get("optional") else {}
        model = type("Note", (BaseModel,), {**fields, **defaults, "model_config": ConfigDict(extra="forbid")})

        @fr.workflow
        async def flow():
            notes = fr.hook("note", model)
            return [dict(await notes), dict(await notes)]

        return flow

    run = make().start()
    local.skip()
    run.send("note", {"text": "a"})
    local.skip()
    with pytest.raises(fr.Divergence, match="schema"):
        run.upgrade(make(optional=False))
    run.upgrade(make(optional=True))
    (wait,) = [each for each in local.access.call(reports.detail, run.id)["waits"] if each["kind"] == "hook"]
    assert "urgent" in wait["schema"]["properties"]
    with pytest.raises(fr.InvalidInput, match="urgent"):
        run.send("note", {"text": "b", "urgent": []})
    run.send("note", {"text": "b", "urgent": True})
    assert run.result() == [{"text": "a", "urgent": False}, {"text": "b", "urgent": True}]
