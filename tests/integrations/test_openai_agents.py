"""The OpenAI Agents SDK in workflows. The testing kit replays every run, so each test checks the replay."""

import asyncio
import threading
from dataclasses import dataclass, field

import agents
import pytest
from agents import Agent, RunContextWrapper, Runner, function_tool, handoff
from agents.testing import ScriptedModel, assistant_message, function_call
from agents.tracing.processors import BatchTraceProcessor
from openai import AsyncOpenAI, AuthenticationError
from providers import Provider, Reply
from pydantic import BaseModel

import forerun as fr
from forerun.integrations.openai_agents import ModelCandidate, RouteModel, durable

# OpenAI's client runs `uname` for a header.
pytestmark = pytest.mark.subprocess_without_ray
KEY = "sk-0123456789abcdef"
AT_ONCE = {"retry": fr.Retry(delay=0)}
# Tracing stays on, as it is for users, but without the exporter that would call OpenAI.
agents.set_trace_processors([])


def scripted(*turns):
    """Each turn is a text, or a list of calls as names and arguments."""
    return ScriptedModel(
        [assistant_message(turn)]
        if isinstance(turn, str)
        else [function_call(*call, call_id=f"call_{at}_{n}") for n, call in enumerate(turn)]
        for at, turn in enumerate(turns)
    )


def outputs(model):
    return [item["output"] for item in model.last_call.input if "output" in item]


def chat_model(url):
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
    return agents.OpenAIChatCompletionsModel("small", client)


class Endpoint(ModelCandidate):
    def __init__(self, url):
        super().__init__(chat_model(url))


async def ask(agent, streamed=False, **options):
    if not streamed:
        return (await Runner.run(agent, "go", **options)).final_output
    result = Runner.run_streamed(agent, "go", **options)
    async for _ in result.stream_events():
        pass
    return result.final_output


def start(agent, **options):
    @fr.workflow
    async def flow():
        return await ask(agent, **options)

    return flow.start()


def steps(run):
    return [step.name for step in run.steps()]


def failure_of(run):
    with pytest.raises(fr.RunFailed) as caught:
        run.result()
    return caught.value.cause


@function_tool
def add(a: int, b: int) -> int:
    assert fr.step_info().idempotency_key
    return a + b


@pytest.mark.parametrize("streamed", [False, True])
def test_model_calls_and_tools_are_steps(local, streamed):
    model = scripted([("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})], "done")
    run = start(durable(Agent("bot", model=model, tools=[add])), streamed=streamed)
    assert (run.result(), outputs(model)) == ("done", ["3", "7"])
    assert steps(run) == ["bot.model", "bot.tool.add", "bot.tool.add", "bot.model"]


def test_a_broken_stream_is_retracted_and_the_workflow_gets_only_the_whole_one(local):
    with Provider(Reply(["Go", "od"], fault="drop", after=1), Reply(["Hel", "lo"])) as provider:
        agent = durable(Agent("bot", model=chat_model(provider.url)), stream="text", model_step=AT_ONCE)

        @fr.workflow
        async def deltas():
            events = Runner.run_streamed(agent, "go").stream_events()
            raw = [each.data async for each in events if each.type == "raw_response_event"]
            return [each.delta for each in raw if each.type == "response.output_text.delta"]

        run = deltas.start()
        assert run.result() == ["Hello"]
    chunks = [(chunk.value, chunk.abandoned) for chunk in run.stream("text")]
    assert chunks == [("Go", True), ("Hel", False), ("lo", False)]


def test_a_refusal_is_not_retried_and_its_key_is_not_stored(local):
    with Provider(Reply(status=401, error={"message": f"bad key {KEY}"})) as provider:
        run = start(durable(Agent("bot", model=chat_model(provider.url))))
        assert isinstance(failure_of(run), AuthenticationError) and len(provider.requests) == 1
    assert KEY not in repr(run.history())


def test_a_model_given_by_name_comes_from_the_provider_with_its_default_settings(local):
    model, names = scripted("hi"), []

    class Catalogue(agents.ModelProvider):
        def get_model(self, name):
            names.append(name)
            return model

    plain = Agent("bot", model="gpt-5")
    assert start(durable(plain, provider=Catalogue())).result() == "hi"
    assert (names, model.last_call.model_settings.reasoning) == (["gpt-5"], plain.model_settings.reasoning)


@pytest.mark.parametrize("streamed", [False, True])
def test_an_approval_is_a_suspension_that_outlasts_the_tool_s_timeout(local, streamed):
    paid = []

    async def is_large(context, arguments, call):
        return arguments["cents"] > 100

    @function_tool(needs_approval=is_large, timeout=60)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    # The policy would take the last for a small one, were it asked before validation has made it a number.
    model = scripted([("pay", {"cents": each}) for each in (5, 500, "900")], "done")
    run = start(durable(Agent("bot", model=model, tools=[pay])), streamed=streamed)
    run.next_suspension()
    local.skip(3600)
    large, text = run.suspensions()
    assert large.request == {"wants": "approval", "agent": "bot", "tool": "pay", "arguments": {"cents": 500}}
    run.answer(large.id, True)
    run.answer(text.id, False)
    assert (run.result(), paid) == ("done", [5, 500])
    assert outputs(model) == ["paid", "paid", "This call was not approved."]


def test_outside_a_workflow_an_approval_interrupts_as_usual():
    @function_tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    async def main():
        result = await Runner.run(agent, "go")
        state = result.to_state()
        state.approve(*result.interruptions)
        return (await Runner.run(agent, state)).final_output

    model = scripted([("pay", {})], "done")
    agent = durable(Agent("bot", model=model, tools=[pay]), stream="text")
    assert (asyncio.run(main()), outputs(model)) == ("done", ["paid"])


@dataclass
class Cart:
    items: list = field(default_factory=list)
    owner: str = ""
    lock: object = field(default_factory=threading.Lock)


@function_tool(failure_error_function=None)
def put(context: RunContextWrapper[Cart], item: str) -> int:
    with context.context.lock:
        context.context.items.append(item)
    if fr.step_info().attempt == 1:
        raise ConnectionError
    return len(context.context.items)


def test_handoffs_in_a_ring_and_changes_to_the_context_replay(local):
    called = []

    def take_over(context):
        called.append(fr.step_info().step_id)
        context.context.owner = "shop"

    front = Agent("front", model=scripted([("transfer_to_shop", {})], "bye"))
    turns = [("put", {"item": "tea"})], [("put", {"item": "jam"})], [("transfer_to_front", {"": ""})]
    shop = Agent("shop", model=ScriptedModel(
        [function_call(*call, call_id=f"shop_{n}")] for n, (call,) in enumerate(turns)
    ), tools=[put], handoffs=[front])  # fmt: skip
    front.handoffs.append(handoff(shop, on_handoff=take_over))
    agent = durable(front, tool_step=AT_ONCE)

    @fr.workflow
    async def shopping():
        return await ask(agent, context=(cart := Cart())), cart.items, cart.owner

    run = shopping.start()
    assert run.result() == ("bye", ["tea", "jam"], "shop") and len(called) == 1
    assert steps(run)[:4] == ["front.model", "front.handoff.transfer_to_shop", "shop.model", "shop.tool.put"]
    assert steps(run)[-1] == "front.model"


def test_parallel_additions_to_one_list_are_both_kept(local):
    model = scripted([("put", {"item": "tea"}), ("put", {"item": "jam"})], "done")
    agent = durable(Agent("bot", model=model, tools=[put]), tool_step=AT_ONCE)

    @fr.workflow
    async def shopping():
        await ask(agent, context=(cart := Cart()))
        return cart.items

    assert sorted(shopping.run()) == ["jam", "tea"]


def test_a_durable_agent_as_a_tool_makes_its_own_steps(local):
    inner = durable(Agent("inner", model=scripted([("add", {"a": 1, "b": 1})], "two"), tools=[add]))
    model = ScriptedModel(
        [[function_call("sum", {"input": "1+1"}, call_id="c")], [assistant_message("done")]]
    )
    run = start(durable(Agent("outer", model=model, tools=[inner.as_tool("sum", "Adds.")])))
    assert (run.result(), outputs(model)) == ("done", ["two"])
    assert steps(run) == ["outer.model", "inner.model", "inner.tool.add", "inner.model", "outer.model"]


def test_a_step_as_a_tool_keeps_its_options(local):
    attempts = []

    @function_tool(failure_error_function=None)
    @fr.step(retry=fr.Retry(attempts=1))
    def wire(cents: int) -> str:
        attempts.append(cents)
        raise ConnectionError

    failure_of(start(durable(Agent("bot", model=scripted([("wire", {"cents": 1})]), tools=[wire]))))
    assert attempts == [1]

    @function_tool
    @fr.step(retry=fr.Retry(delay=0))
    def flaky() -> int:
        return 1 // (fr.step_info().attempt - 1)

    model = scripted([("flaky", {})], "done")
    assert (start(durable(Agent("bot", model=model, tools=[flaky]))).result(), outputs(model)) == (
        "done",
        ["1"],
    )


def test_cancelling_the_run_cancels_its_tool(local):
    began, ended = threading.Event(), threading.Event()

    @function_tool
    async def wait() -> None:
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    run = start(durable(Agent("bot", model=scripted([("wait", {})]), tools=[wait])))
    assert began.wait(30)
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result()
    assert ended.wait(30)


class Sum(BaseModel):
    total: int


@pytest.mark.parametrize("streamed", [False, True])
def test_a_route_as_the_model_fails_over_with_tools_and_an_output_type(local, streamed):
    replies = Reply([], [("add", {"a": 1, "b": 2})]), Reply(['{"total"', ": 3}"])
    with Provider(Reply(status=503)) as down, Provider(*replies) as up:
        route = fr.route("llm", {"a": fr.candidate(Endpoint, down.url), "b": fr.candidate(Endpoint, up.url)})
        agent = Agent("bot", model=RouteModel(route), tools=[add], output_type=Sum, handoffs=[Agent("other")])
        assert start(durable(agent), streamed=streamed).result() == Sum(total=3)
    assert down.requests and len(up.requests) == 2
    assert [each["function"]["name"] for each in up.requests[0]["tools"]] == ["add", "transfer_to_other"]
    assert "total" in up.requests[0]["response_format"]["json_schema"]["schema"]["properties"]


def test_what_cannot_be_a_step_is_refused():
    with pytest.raises(fr.DefinitionError, match="'bot' has a ComputerTool"):
        durable(Agent("front", handoffs=[Agent("bot", tools=[agents.ComputerTool(lambda **_: None)])]))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("override", [None, "large", "an object"])
def test_a_run_config_s_model_and_provider_are_honoured_as_steps(local, override, streamed):
    class Catalogue(agents.ModelProvider):
        def get_model(self, name):
            return scripted(name)

    model = scripted(override) if override == "an object" else override
    config = agents.RunConfig(model=model, model_provider=Catalogue())
    run = start(durable(Agent("bot", model="small")), streamed=streamed, run_config=config)
    assert (run.result(), steps(run)) == (override or "small", ["bot.model"])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_guardrail_s_agent_can_trip_the_run(local, streamed):
    judge = durable(Agent("judge", model=scripted("rude")))

    @agents.input_guardrail
    async def is_polite(context, agent, text):
        verdict = (await Runner.run(judge, text)).final_output
        return agents.GuardrailFunctionOutput(verdict, tripwire_triggered=verdict == "rude")

    run = start(durable(Agent("bot", model=scripted("hi"), input_guardrails=[is_polite])), streamed=streamed)
    assert isinstance(failure_of(run), agents.InputGuardrailTripwireTriggered) and "judge.model" in steps(run)


def test_a_trace_processor_that_a_workflow_makes_exports_by_the_real_clock(local):
    """The SDK makes its default one at the first trace, which is in workflow code."""
    exported, made = threading.Event(), []

    class Exporter:
        def export(self, items):
            exported.set()

    @fr.workflow
    async def tracing():
        made.append(BatchTraceProcessor(Exporter(), schedule_delay=0))

    tracing.run()
    made[0].on_span_end("a span")
    assert exported.wait(20)
    made[0].shutdown()


@pytest.mark.parametrize(
    ("decorate", "streamed"), [(lambda fn: fn, False), (fr.step, False), (fr.step, True)]
)
def test_a_cancelled_run_waits_for_a_tool_s_thread(local, decorate, streamed):
    began, compensated, order = threading.Event(), threading.Event(), []

    def charge(context: RunContextWrapper) -> None:
        began.set()
        compensated.wait(0.3)
        order.append("charged")

    @fr.step
    async def refund():
        order.append("refunded")
        compensated.set()

    agent = durable(Agent("bot", model=scripted([("charge", {})]), tools=[function_tool(decorate(charge))]))

    @fr.workflow
    async def buy():
        try:
            await ask(agent, streamed=streamed)
        finally:
            await refund()

    run = buy.start()
    assert began.wait(60)
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result()
    assert order == ["charged", "refunded"]


def test_a_tool_that_is_added_to_the_durable_copy_is_refused(local):
    agent = durable(Agent("bot", model=scripted([("add", {"a": 1, "b": 2})], "done")))
    assert "'add' after durable()" in str(failure_of(start(agent.clone(tools=[add]))))


def by_chat(url):
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
    return agents.MultiProvider(openai_client=client, openai_use_responses=False)


@pytest.mark.parametrize(
    ("own", "config"),
    [
        (None, {"model": "gpt-4.1"}),
        ("gpt-4.1", {"model": "gpt-5"}),
        ("openai/gpt-5", {}),
        ("gpt-5", {"model_settings": agents.ModelSettings(extra_args={"verbosity": "high"})}),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_provider_gets_the_request_that_the_ordinary_agent_makes(local, own, config, streamed):
    with Provider() as provider:

        def options():
            run_config = agents.RunConfig(model_provider=by_chat(provider.url), **config)
            return {"streamed": streamed, "run_config": run_config}

        asyncio.run(ask(agent := Agent("bot", model=own), **options()))
        start(durable(agent), **options()).result()
    assert provider.requests[0] == provider.requests[1]


def test_a_clone_with_another_model_is_durable_and_an_ordinary_agent_is_refused_by_name(local):
    with Provider() as provider:
        run = start(durable(Agent("bot", model=scripted())).clone(model=chat_model(provider.url)))
        assert (run.result(), steps(run)) == ("Hello world", ["bot.model"])
        front = durable(Agent("front", model=scripted([("transfer_to_late", {})])))
        front.handoffs.append(Agent("late", model=chat_model(provider.url)))
        assert "'late' would call its model from workflow code" in str(failure_of(start(front)))
    assert len(provider.requests) == 1


def test_a_result_that_cannot_be_stored_reaches_the_model_as_its_text(local):
    class Row:
        def __str__(self):
            return "order 7"

    model, tool = scripted([("find", {})], "done"), function_tool(lambda: Row(), name_override="find")
    assert start(durable(Agent("bot", model=model, tools=[tool]))).result() == "done"
    assert outputs(model) == ["order 7"]


def test_what_an_ordinary_agent_uses_as_a_tool_is_counted_on_replay_too(local):
    def outer():
        inner, front = scripted("because"), scripted([("ask", {"input": "why"})], "done")
        inner.set_default_usage(agents.Usage(requests=1, input_tokens=5, output_tokens=2, total_tokens=7))
        front.set_default_usage(agents.Usage(requests=1, input_tokens=30, total_tokens=30))
        return Agent("bot", model=front, tools=[Agent("inner", model=inner).as_tool("ask", "Asks.")])

    agent = durable(outer())

    @fr.workflow
    async def flow():
        return (await Runner.run(agent, "go")).context_wrapper.usage

    usual = asyncio.run(Runner.run(outer(), "go")).context_wrapper.usage
    assert flow.run() == usual and (usual.requests, usual.total_tokens) == (3, 67)


def test_an_approval_within_an_ordinary_agent_as_a_tool_is_refused(local):
    pay = function_tool(lambda: "paid", name_override="pay", needs_approval=True)
    inner = Agent("inner", model=scripted([("pay", {})]), tools=[pay])
    outer = Agent("bot", model=scripted([("ask", {"input": "pay"})]), tools=[inner.as_tool("ask", "Asks.")])
    assert "Use durable(agent).as_tool" in str(failure_of(run := start(durable(outer))))
    assert run.steps()[-1].attempts == 1


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("size", [1, 600_000])
def test_a_replay_takes_other_instructions_but_not_other_input(local, streamed, size):
    agent, prompt = durable(Agent("bot", instructions="It is Monday.", model=scripted("hi"))), ["a" * size]

    @fr.workflow
    async def flow():
        if not streamed:
            return (await Runner.run(agent, prompt[0])).final_output
        async for _ in (result := Runner.run_streamed(agent, prompt[0])).stream_events():
            pass
        return result.final_output

    (run := flow.start()).result()
    agent.instructions = "It is Tuesday."
    fr.testing.replay(flow, run.history())
    prompt[0] += "b"
    with pytest.raises(fr.Divergence, match="`input`"):
        fr.testing.replay(flow, run.history())
