"""`agent.override` in a test. The kit replays each run."""

from concurrent.futures import ThreadPoolExecutor

from pydantic_ai import ModelResponse, RunContext, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai_kit import calling, durable, start, steps

import forerun as fr
from forerun.workflows.vm import monkeypatches


def saying(text):
    async def respond(messages, info):
        return ModelResponse([TextPart(text)])

    return FunctionModel(respond)


def test_an_override_reaches_a_workflow_for_as_long_as_it_lasts():
    agent = durable(saying("real"))
    with agent.override(model=TestModel(custom_output_text="outer")), fr.testing.local():
        assert (run := start(agent)).result() == "outer" and steps(run) == [("bot.model", 1)]
        with agent.override(model=saying("inner")):
            assert start(agent).result() == "inner"
        assert start(agent).result() == "outer"
    with fr.testing.local():
        assert start(agent).result() == "real"


def test_an_overridden_model_s_provider_is_never_made_and_its_stand_in_can_stream(local):
    agent = durable("nobody:nothing", stream="text", defer_model_check=True)
    with agent.override(model=TestModel(custom_output_text="Hello there")):
        assert (run := start(agent)).result() == "Hello there"
    assert "".join(chunk.value for chunk in run.stream("text")) == "Hello there"


def test_it_reaches_tools_and_steps_but_not_the_program_s_other_threads(local):
    async def whose(ctx: RunContext[str]) -> str:
        return ctx.deps

    agent = durable(saying("real"), tools=[whose])

    @fr.step
    async def ask():
        return (await agent.run("go")).output

    @fr.workflow
    async def in_a_step():
        return await ask()

    with agent.override(model=calling(("whose", {})), deps="the test's"), ThreadPoolExecutor() as pool:
        assert start(agent, deps="the workflow's").result() == in_a_step.run() == "the test's"
        assert pool.submit(agent.run_sync, "go").result().output == "real"


def test_a_run_s_own_override_wins_and_reaches_no_other_run(local):
    agent = durable(saying("real"))

    @fr.workflow
    async def overriding():
        with agent.override(model="test"):
            await fr.suspend("go on?", bool)
            return (await agent.run("go")).output

    with agent.override(model=saying("the test's")):
        wait = (run := overriding.start()).next_suspension()
        assert start(agent).result() == "the test's"
        run.answer(wait.id, True)
        assert run.result() == "success (no tool calls)"


def test_an_actor_s_thread_overrides_nothing_for_the_runs_there(local, monkeypatch):
    agent = durable(saying("real"))
    monkeypatch.setattr(monkeypatches, "_for_good", True)
    with agent.override(model=saying("a thread's")):
        assert start(agent).result() == "real"
