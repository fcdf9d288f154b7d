"""A model whose calls are steps, and the form in which its stream events are stored."""

import copy
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing, suppress
from functools import cached_property, partial
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

from agents import (
    Agent,
    Model,
    ModelProvider,
    ModelResponse,
    ModelRetryAdvice,
    ModelRetryAdviceRequest,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
)
from agents.run_internal import turn_preparation

from forerun.errors import DefinitionError
from forerun.integrations.closures import ClosureStep, StepOptions, never_retrying
from forerun.integrations.providers import hiding_keys, is_refusal
from forerun.workflows.define.steps import Step, emit
from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.digests import MAY_DIFFER
from forerun.workflows.vm.patching import redirect

# An event, and the attributes that the SDK has put on it behind pydantic's back.
Frame = tuple[Any, dict[str, Any]]


class ModelSteps(NamedTuple):
    """How an agent's model calls become steps."""

    name: str
    options: StepOptions
    stream: str | None
    provider: ModelProvider | None


class SteppedAgent(Agent[Any]):
    """An agent whose model calls are steps. It keeps its `model`, from which the SDK infers settings."""

    model_steps: ClassVar[ModelSteps]


class StepModel(Model):
    """Stands for a model during one turn. One that is given by name is looked up in the step."""

    def __init__(self, steps: ModelSteps, choice: Model | str | None, provider: ModelProvider) -> None:
        self._name, self._stream = steps.name, steps.stream
        self._choice, self._provider = choice, steps.provider or provider
        self._options = never_retrying(is_refusal, steps.options)
        self._inferred: dict[str, Any] = {}

    @cached_property
    def _model(self) -> Model:
        return self._look_up()

    def _look_up(self) -> Model:
        return self._choice if isinstance(self._choice, Model) else self._provider.get_model(self._choice)

    def get_default_model_settings(self) -> ModelSettings | None:
        """The SDK asks only about a name with a provider's prefix."""
        with suppress(Exception):  # The step will meet the same error, and a replay needs no key.
            return self._look_up().get_default_model_settings()
        return None

    def _get_request_settings(self, settings: ModelSettings, **inferred: Any) -> ModelSettings:
        """A model may drop the inferred settings that it can't take. That waits for the step."""
        self._inferred = inferred
        return settings

    def _with_own_settings(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The rest of a call's arguments. The settings come first among them, or by name."""
        if not self._inferred:
            return args, kwargs
        adjust: Callable[[Any], ModelSettings] = partial(self._model._get_request_settings, **self._inferred)
        if args:
            return (adjust(args[0]), *args[1:]), kwargs
        return args, kwargs | {"model_settings": adjust(kwargs["model_settings"])}

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        """A workflow's decisions can't rest on a live client, and the step has been retried already."""
        return None if current_vm() else self._model.get_retry_advice(request)

    def _step(self, call: Callable[..., Any]) -> Step[..., Any]:
        """Its arguments only identify it. Instructions that have the date differ in each process."""
        setattr(call, MAY_DIFFER, "system")
        return ClosureStep(call, name=self._name, **self._options)

    async def get_response(self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        async def call(**_: Any) -> ModelResponse:
            with hiding_keys(keys_of(self._model)):
                rest, named = self._with_own_settings(args, kwargs)
                return await self._model.get_response(system_instructions, input, *rest, **named)

        return await self._step(call)(system=system_instructions, input=input)

    async def stream_response(
        self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """A workflow gets the events once the response is whole, with each run of deltas joined."""

        def live() -> Any:
            rest, named = self._with_own_settings(args, kwargs)
            events: Any = self._model.stream_response(system_instructions, input, *rest, **named)
            return aclosing(events)

        async def call(**_: Any) -> list[Frame]:
            seen = []
            with hiding_keys(keys_of(self._model)):
                async with live() as events:
                    async for event in events:
                        if self._stream and event.type == "response.output_text.delta":
                            await emit(event.delta, self._stream)
                        seen.append(event)
            return [frame_of(event) for event in _joined(seen)]

        if not current_vm():
            async with live() as events:
                async for event in events:
                    yield event
            return
        for frame in await self._step(call)(system=system_instructions, input=input, streamed=True):
            yield event_of(frame)


def _get_model_stub(agent: Any, run_config: Any, *, _forerun: Any) -> Any:
    return _forerun(agent, run_config)


def _get_model(original: Callable[..., Model], agent: Agent[Any], config: RunConfig) -> Model:
    if isinstance(agent, SteppedAgent):
        choice = agent.model if config.model is None else config.model
        config = copy.copy(config)
        config.model = StepModel(agent.model_steps, choice, config.model_provider)
    model = original(agent, config)
    if current_vm() and isinstance(model, OpenAIResponsesModel | OpenAIChatCompletionsModel):
        raise DefinitionError(
            f"the agent {agent.name!r} would call its model from workflow code. Pass it to durable(), also "
            "if it is a guardrail's agent, or a handoff that was added afterwards"
        )
    return model


# The SDK shows a model no `RunConfig`. Without this, its provider would be ignored and its model be no step.
redirect(ExitStack(), turn_preparation.get_model, _get_model_stub, _get_model)


def keys_of(model: Model) -> Iterator[object]:
    """The API key of the SDK's own models, and of its adapters for other providers."""
    yield getattr(getattr(model, "_client", None), "api_key", None)
    yield getattr(model, "api_key", None)


def frame_of(event: Any) -> Frame:
    return event, {name: part for name, part in vars(event).items() if name not in type(event).model_fields}


def event_of(frame: Frame) -> Any:
    frame[0].__dict__.update(frame[1])
    return frame[0]


def _joined(events: list[Any]) -> Iterator[Any]:
    def text_of(event: Any) -> object:
        if not (event.type.endswith(".delta") and isinstance(getattr(event, "delta", None), str)):
            return id(event)
        places = ("type", "item_id", "output_index", "content_index", "summary_index")
        return [getattr(event, name, None) for name in places]

    for _, run in groupby(events, text_of):
        first, *rest = run
        if rest:
            first = first.model_copy(update={"delta": first.delta + "".join(each.delta for each in rest)})
        yield first
