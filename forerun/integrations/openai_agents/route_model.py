"""A route as an agent's model: `RouteModel` in the caller, and a `ModelCandidate` for each provider."""

import copy
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from agents import AgentOutputSchemaBase, Model, ModelResponse, MultiProvider

from forerun.errors import UnstorableValue
from forerun.integrations.openai_agents.models import Frame, event_of, frame_of, keys_of
from forerun.integrations.providers import hiding_keys, restartable, route_name
from forerun.storage.codec.values import encode

_PARAMETERS = (
    "system_instructions",
    "input",
    "model_settings",
    "tools",
    "output_schema",
    "handoffs",
    "tracing",
)
# A provider sends these before it has produced anything, so a failure after them can still fail over.
_OPENINGS = ("response.created", "response.queued", "response.in_progress")


class ModelCandidate:
    """A route's candidate for one model. Pass the model's name, or build the model in a subclass."""

    def __init__(self, model: Model | str) -> None:
        self._model = model if isinstance(model, Model) else MultiProvider().get_model(model)
        if (client := getattr(self._model, "_client", None)) and hasattr(client, "max_retries"):
            client.max_retries = 0  # The client's own retries would delay the failover.

    async def get_response(self, request: dict[str, Any]) -> ModelResponse:
        with hiding_keys(keys_of(self._model)):
            return await self._model.get_response(**request)

    async def stream_response(self, request: dict[str, Any]) -> AsyncGenerator[Frame, None]:
        held: list[Frame] = []
        with hiding_keys(keys_of(self._model)):
            async with aclosing(self._model.stream_response(**request)) as events:  # type: ignore[type-var]
                async for event in events:
                    held.append(frame_of(event))
                    while held and event.type not in _OPENINGS:
                        yield held.pop(0)


class RouteModel(Model):
    """A model whose requests go to a route of `ModelCandidate`s, with its failover and shared health."""

    def __init__(self, route: ModelCandidate) -> None:
        route_name(route, "get_response", "stream_response")
        self._route = route

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        return await self._route.get_response(_request(args, kwargs))

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(restartable(self._route.stream_response(_request(args, kwargs)))) as frames:
            async for frame in frames:
                yield event_of(frame)


@dataclass
class SchemaOnly(AgentOutputSchemaBase):
    """What a model needs to know of an output type. The caller's runner does the validating."""

    title: str
    schema: dict[str, Any]
    strict: bool

    def is_plain_text(self) -> bool:
        return False

    def name(self) -> str:
        return self.title

    def json_schema(self) -> dict[str, Any]:
        return self.schema

    def is_strict_json_schema(self) -> bool:
        return self.strict

    def validate_json(self, json_str: str) -> Any:
        raise TypeError("a route's candidate has only the schema of the agent's output type")


def _request(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a model call as a storable value."""
    request = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    for name in ("tools", "handoffs"):
        request[name] = [_without_code(each) for each in request[name]]
    if (output := request["output_schema"]) is not None:
        request["output_schema"] = (
            None
            if output.is_plain_text()
            else SchemaOnly(output.name(), output.json_schema(), output.is_strict_json_schema())
        )
    return request


def _without_code(definition: Any) -> Any:
    """A tool or a handoff with None for each of its callbacks, which only the runner calls."""
    made = copy.copy(definition)
    for name, part in vars(made).items():
        try:
            encode(part)
        except UnstorableValue:
            vars(made)[name] = None
    return made
