"""A model whose calls are steps, and the form in which its stream events are stored."""

import copy
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing
from functools import cached_property
from itertools import groupby
from typing import Any

from agents import (
    Agent,
    Model,
    ModelProvider,
    ModelResponse,
    ModelRetryAdvice,
    ModelRetryAdviceRequest,
    MultiProvider,
    RunConfig,
)
from agents.run_internal import turn_preparation

from forerun.integrations.closures import StepOptions, never_retrying, run_as_step
from forerun.integrations.providers import hiding_keys, is_refusal
from forerun.workflows.define.steps import emit
from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.patching import redirect

# An event, and the attributes that the SDK has put on it behind pydantic's back.
Frame = tuple[Any, dict[str, Any]]


class StepModel(Model):
    """Stands for a model. One that is given by name is looked up in the first step that needs it."""

    tool_options: StepOptions  # Those of its agent's MCP tools. They are here since a clone keeps the model.

    def __init__(
        self,
        name: str,
        choice: Model | str | None,
        provider: ModelProvider | None,
        options: StepOptions,
        stream: str | None,
    ) -> None:
        self._name, self._choice, self._provider, self._stream = name, choice, provider, stream
        self._options = never_retrying(is_refusal, options)

    def under(self, config: RunConfig) -> "StepModel":
        """The same steps, around the model that this configuration selects."""
        if config.model is None and (self._provider or isinstance(self._choice, Model)):
            return self
        choice = self._choice if config.model is None else config.model
        provider = self._provider or config.model_provider
        return StepModel(self._name, choice, provider, self._options, self._stream)

    @cached_property
    def _model(self) -> Model:
        if isinstance(self._choice, Model):
            return self._choice
        return (self._provider or MultiProvider()).get_model(self._choice)

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        """A workflow's decisions can't rest on a live client, and the step has been retried already."""
        return None if current_vm() else self._model.get_retry_advice(request)

    async def get_response(self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        async def call() -> ModelResponse:
            with hiding_keys(keys_of(self._model)):
                return await self._model.get_response(system_instructions, input, *args, **kwargs)

        return await run_as_step(self._name, call, self._options, system=system_instructions, input=input)

    async def stream_response(
        self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """A workflow gets the events once the response is whole, with each run of deltas joined."""

        def live() -> Any:
            events: Any = self._model.stream_response(system_instructions, input, *args, **kwargs)
            return aclosing(events)

        async def call() -> list[Frame]:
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
        identity = {"system": system_instructions, "input": input, "streamed": True}
        for frame in await run_as_step(self._name, call, self._options, **identity):
            yield event_of(frame)


def _get_model_stub(agent: Any, run_config: Any, *, _forerun: Any) -> Any:
    return _forerun(agent, run_config)


def _get_model(original: Callable[..., Model], agent: Agent[Any], config: RunConfig) -> Model:
    if isinstance(agent.model, StepModel):
        config = copy.copy(config)
        config.model = agent.model.under(config)
    return original(agent, config)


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
