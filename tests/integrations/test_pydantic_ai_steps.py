"""Pydantic AI's model calls and tools as steps. The kit replays every run, so each test checks that too."""

import asyncio
import threading
from dataclasses import dataclass, field
from datetime import timedelta

import pytest
from providers import Provider, Reply
from pydantic_ai import (
    Agent,
    FunctionToolCallEvent,
    FunctionToolset,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    UserError,
)
from pydantic_ai.capabilities import Hooks
from pydantic_ai.exceptions import ModelHTTPError, ModelRateLimitError
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import DynamicToolset
from pydantic_ai_kit import (
    KEY,
    Endpoint,
    calling,
    durable,
    failure_of,
    openai,
    routed,
    start,
    steps,
)

import forerun as fr
from forerun.integrations.pydantic_ai import ForerunDurability, RouteModel

pytestmark = pytest.mark.subprocess_without_ray  # The OpenAI client runs `uname`.


def test_model_calls_and_tools_are_steps_and_a_def_gets_a_thread_only_there(local):
    agent, threads = durable(calling(("add", {"a": 1, "b": 2}))), []
    agent.instructions(lambda: "Be brief.")

    @agent.tool_plain
    def add(a: int, b: int) -> int:
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        threads.append(fr.step_info().attempt)
        return a + b

    run = start(agent)
    assert run.result() == "3" and threads == [1]
    assert steps(run) == [("bot.model", 1), ("bot.tool.add", 1), ("bot.model", 1)]


@pytest.mark.parametrize("how", ["run", "run_stream", "run_stream_events", "iter"])
def test_each_way_of_running_an_agent_works_with_plain_functions_as_hooks(local, how):
    hooks = Hooks(before_run=lambda ctx: None, after_run=lambda ctx, result: result)
    with Provider(Reply(tokens=[], tool_calls=[("look", {})]), Reply()) as provider:
        agent = durable(openai(provider.url), hooks, metadata=lambda ctx: {"by": "test"})
        agent.tool_plain(name="look")(lambda: "seen")
        agent.instructions(lambda: "Be brief.")
        agent.output_validator(lambda output: output.upper())

        @fr.workflow
        async def ask():
            if how == "run":
                return (await agent.run("go")).output
            async with getattr(agent, how)("go") as running:
                if how == "run_stream":
                    return await running.get_output()
                last = [each async for each in running][-1]
                return (running if how == "iter" else last).result.output

        assert ask.run() == "HELLO WORLD" and len(provider.requests) == 2


def test_outside_a_workflow_the_agent_is_an_ordinary_one():
    with Provider() as provider:
        assert asyncio.run(durable(openai(provider.url), stream="text").run("go")).output == "Hello world"


def test_a_model_given_by_name_is_built_from_the_environment(local, monkeypatch):
    with Provider() as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        assert start(durable("openai-chat:small")).result() == "Hello world"


@dataclass
class Deps:
    notes: list = field(default_factory=list)
    lock: object = field(default_factory=threading.Lock)


def test_each_attempt_gets_its_own_copies_and_shares_what_has_none(local):
    agent, seen = durable(calling(("note", {"words": ["a"]})), deps_type=Deps), []
    lock = threading.Lock()

    @agent.tool
    async def note(ctx: RunContext[Deps], words: list[str]) -> str:
        seen.append((list(words), list(ctx.deps.notes), len(ctx.messages), ctx.prompt, ctx.deps.lock))
        for each in (words, ctx.deps.notes, ctx.messages):
            each.clear() if each else each.append("changed")
        if len(seen) == 1:
            raise OSError("once")
        return "noted"

    @fr.workflow
    async def ask():
        await agent.run("go", deps=Deps(notes := [], lock))
        return notes

    assert ask.run() == ["changed"] and seen == [(["a"], [], 2, "go", lock)] * 2


@pytest.mark.parametrize("where", ["tool", "validator", "toolset"])
def test_wherever_a_step_shows_its_context_the_workflow_s_parts_are_refused(local, where):
    refusals = []

    def look(ctx):
        with pytest.raises(UserError) as caught:
            _ = ctx.capabilities
        refusals.append(str(caught.value))

    class Looking(FunctionToolset):
        async def call_tool(self, name, tool_args, ctx, tool):
            look(ctx)
            return await super().call_tool(name, tool_args, ctx, tool)

    def with_context(ctx: RunContext) -> None:
        look(ctx)

    def plain() -> None: ...

    tool = Tool(
        with_context if where == "tool" else plain, args_validator=look if where == "validator" else None
    )
    toolset = (Looking if where == "toolset" else FunctionToolset)([tool], id="tools")
    agent = Agent("test", name="bot", toolsets=[toolset], capabilities=[ForerunDurability()])

    @fr.workflow
    async def flow():
        await agent.run("go")

    flow.run()
    assert len(refusals) == 1 and "belongs to the workflow" in refusals[0]


def test_parallel_tools_changes_to_deps_are_kept_even_with_a_model_retry(local):
    agent = durable(calling(("note", {"word": "a"}), ("note", {"word": "b"})), deps_type=Deps)

    @agent.tool
    def note(ctx: RunContext[Deps], word: str) -> None:
        ctx.deps.notes.append(word)
        if word == "b":
            raise ModelRetry("not so")

    @fr.workflow
    async def ask():
        await agent.run("go", deps=(deps := Deps()))
        return deps.notes

    assert sorted(ask.run()) == ["a", "b"]


def test_what_a_tool_s_own_agent_used_is_counted_on_replay_too(local):
    agent = durable(calling(("delegate", {})))
    helper = Agent(FunctionModel(lambda messages, info: ModelResponse([TextPart("helped")])))

    @agent.tool
    async def delegate(ctx: RunContext) -> str:
        return (await helper.run("help", usage=ctx.usage)).output

    @fr.workflow
    async def count():
        return (await agent.run("go")).usage.requests

    assert count.run() == 3


def test_a_tool_outside_a_step_can_call_steps_and_durable_agents(local):
    agent = durable(calling(("delegate", {})))
    model = FunctionModel(lambda messages, info: ModelResponse([TextPart("helped")]))
    helper = Agent(model, name="helper", capabilities=[ForerunDurability()])

    @agent.tool_plain(durable=False)
    async def delegate() -> str:
        await fr.sleep(timedelta(days=3))
        return (await helper.run("help")).output

    run = start(agent)
    assert run.result() == "helped"
    assert [name for name, _ in steps(run)] == ["bot.model", "helper.model", "bot.model"]


def test_a_tool_that_is_a_step_keeps_its_options(local):
    @fr.step(retry=fr.Retry(attempts=1))
    def charge(cents: int) -> str:
        raise OSError("declined")

    run = start(durable(calling(("charge", {"cents": 5})), tools=[charge]))
    assert isinstance(failure_of(run), OSError) and steps(run)[-1] == ("bot.tool.charge", 1)


def test_queues_limit_model_calls_and_tools(local):
    @fr.step(queue=fr.Queue("search", per_key=1), queue_key=lambda tenant: tenant)
    async def search(tenant: str) -> str:
        return tenant

    capability = ForerunDurability(model_step={"queue": fr.Queue("model", rate=(1, 3600))})
    agent = Agent(
        calling(("search", {"tenant": "ann"})), name="bot", tools=[search], capabilities=[capability]
    )
    run = start(agent)
    assert run.result() == "ann"
    first, tool, second = run.steps()
    assert tool.name == search.name and second.ended_at - first.started_at >= 3599


def test_a_model_retry_goes_to_the_model_and_an_unstorable_result_is_refused_at_once(local):
    async def picky() -> str:
        raise ModelRetry("not so")

    async def odd():
        return threading.Lock()

    run = start(durable(calling(("picky", {})), tools=[picky]))
    assert "not so" in run.result() and steps(run)[1] == ("bot.tool.picky", 1)
    run = start(durable(calling(("odd", {})), tools=[odd]))
    assert isinstance(failure_of(run), fr.UnstorableValue) and steps(run)[1] == ("bot.tool.odd", 1)


def test_a_dynamic_toolset_is_built_in_steps_and_one_given_to_the_run_is_refused(local):
    def where() -> bool:
        return fr.in_workflow()

    def build(ctx):
        fr.step_info()
        return FunctionToolset([where])

    agent = durable(calling(("where", {})), toolsets=[DynamicToolset(build, id="late", per_run_step=False)])
    assert start(agent).result() == "False"
    run = start(durable(calling(("where", {}))), toolsets=[FunctionToolset([where])])
    assert isinstance(failure_of(run), UserError) and steps(run) == []


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (401, 1), (429, 4), (503, 4)])
def test_only_errors_that_may_pass_are_retried(local, status, attempts):
    with Provider(Reply(status=status)) as provider:
        error = failure_of(run := start(durable(openai(provider.url))))
    assert isinstance(error, ModelHTTPError) and error.status_code == status
    assert isinstance(error, ModelRateLimitError) == (status == 429)
    assert steps(run) == [("bot.model", attempts)] and len(provider.requests) == attempts


def test_the_options_of_model_steps(local):
    with Provider(Reply(status=400), Reply(fault="stall"), Reply()) as provider:
        options = {"retry": fr.Retry(attempts=3, on=lambda error: True), "timeout": 1}
        agent = Agent(openai(provider.url), name="bot", capabilities=[ForerunDurability(model_step=options)])
        run = start(agent)
        assert run.result() == "Hello world" and steps(run) == [("bot.model", 3)]


@pytest.mark.parametrize("options", [{"num_gpus": 1}, {"retry": 3}, {"timeout": -1}, fr.Retry()])
def test_bad_options_are_refused_when_the_agent_is_defined(options):
    with pytest.raises(fr.InvalidInput):
        ForerunDurability(tool_step=options)


@pytest.mark.parametrize("on_route", [False, True])
@pytest.mark.parametrize("key", [KEY, KEY + "\n"])
def test_no_key_reaches_the_log(local, key, on_route):
    """The first is repeated by the provider, and the second by the client, which can't send it."""
    with Provider(Reply(status=401, error={"message": f"Wrong key: {KEY}"})) as provider:
        route = fr.route("llm", {"only": fr.candidate(Endpoint, provider.url, key)})
        agent = durable(RouteModel(route) if on_route else openai(provider.url, key))
        failure_of(run := start(agent, deps={"key": KEY}, model_settings={"extra_body": {"key": KEY}}))
    assert "***" in repr(run.history()) and KEY not in repr(run.history())


@pytest.mark.parametrize("on_route", [False, True])
def test_text_is_streamed_and_a_broken_stream_is_retracted(local, on_route):
    broken = Reply(tokens=["Good", "bye"], fault="drop", after=1)
    with Provider(broken, Reply(tokens=["Loo", "king"], tool_calls=[("look", {})]), Reply()) as provider:
        agent = durable(routed(provider.url) if on_route else openai(provider.url), stream="text")
        agent.tool_plain(name="look")(lambda: "seen")
        run = start(agent)
        assert run.result() == "Hello world"
    chunks = [(chunk.value, chunk.abandoned) for chunk in run.stream("text")]
    assert chunks == [("Good", True), *((text, False) for text in ("Loo", "king", "Hello", " world"))]
    assert steps(run) == [("bot.model", 2), ("bot.tool.look", 1), ("bot.model", 1)]


def test_an_event_handler_can_emit_whole_events_beside_the_text(local):
    async def publish(ctx, events):
        async for event in events:
            await fr.emit(event, "events")

    with Provider(Reply(tokens=[], tool_calls=[("look", {})]), Reply()) as provider:
        capability = ForerunDurability(stream="text", event_stream_handler=publish)
        agent = Agent(openai(provider.url), name="bot", capabilities=[capability])
        agent.tool_plain(name="look")(lambda: "seen")
        run = start(agent)
        assert run.result() == "Hello world"
    calls = [
        c.value.part.tool_name for c in run.stream("events") if isinstance(c.value, FunctionToolCallEvent)
    ]
    assert calls == ["look"] and [chunk.value for chunk in run.stream("text")] == ["Hello", " world"]


def test_a_retry_gives_each_of_several_like_agent_runs_its_own_results(local):
    agent, broken, calls = durable(calling(("whose", {})), deps_type=str), {"ann"}, []

    @agent.tool
    async def whose(ctx: RunContext[str]) -> str:
        calls.append(ctx.deps)
        if ctx.deps in broken:
            raise fr.FatalError("down")
        return ctx.deps

    @fr.workflow
    async def everyone():
        runs = [agent.run("go", deps=name) for name in ("ann", "bob", "cy")]
        results = await asyncio.gather(*runs, return_exceptions=True)
        for error in (each for each in results if isinstance(each, Exception)):
            raise error
        return [each.output for each in results]

    failure_of(run := everyone.start())
    broken.clear()
    run.retry()
    assert run.result() == ["ann", "bob", "cy"] and sorted(calls) == ["ann", "ann", "bob", "cy"]


def test_a_retry_asks_the_model_again_about_what_has_changed(local):
    async def respond(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("look", {})])
        return ModelResponse([TextPart(f"({messages[2 if len(messages) == 3 else 3].parts[0].content})")])

    errors, outage = [], [fr.FatalError("down")]

    def recover(ctx, *, error, **_):
        errors.append(error)
        return "unknown"

    async def look() -> str:
        if outage:
            raise outage.pop()
        return "seen"

    agent = durable(FunctionModel(respond), Hooks(tool_execute_error=recover), tools=[look])

    @fr.workflow
    async def ask():
        errors.clear()
        first = await agent.run("go")
        second = await agent.run("again", message_history=first.all_messages())
        if errors:
            raise errors[0]
        return first.output, second.output

    failure_of(run := ask.start())
    run.retry(force=True)
    assert run.result() == ("(seen)", "((seen))")


def test_a_replay_takes_other_instructions_but_not_another_prompt(local):
    agent, prompt = durable(FunctionModel(lambda *_: ModelResponse([TextPart("hi")]))), ["go"]

    @fr.workflow
    async def ask():
        return (await agent.run(prompt[0])).output

    (run := ask.start()).result()
    agent.instructions(lambda: "Be brief.")
    fr.testing.replay(ask, run.history())
    prompt[0] = "stop"
    with pytest.raises(fr.Divergence, match="prompt"):
        fr.testing.replay(ask, run.history())
