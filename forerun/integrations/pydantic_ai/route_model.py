"""A route as an agent's model: `RouteModel` in the caller, and a `ModelCandidate` for each provider."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pydantic_ai import ModelMessage, ModelResponse, ModelSettings, PartDeltaEvent, PartStartEvent, RunContext
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.messages import ModelResponseStreamEvent
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_core import PydanticSerializationError

from forerun.errors import UnstorableValue
from forerun.integrations.providers import hiding_keys, restartable, route_name

# Requests and responses cross to a candidate in Pydantic AI's JSON form.
_Messages = list[ModelMessage]
_Frame = dict[str, Any]


def keys_of(model: object) -> Iterator[object]:
    """The API keys of a model's clients. Nothing is looked up until the iterator is read."""
    if isinstance(model, FallbackModel):
        for each in model.models:
            yield from keys_of(each)
    elif isinstance(model, WrapperModel):
        yield from keys_of(model.wrapped)
    else:
        yield getattr(getattr(model, "client", None), "api_key", None)


class ModelCandidate:
    """A route's candidate for one model. Pass the model's name, or build the model in a subclass."""

    def __init__(self, model: Model | str) -> None:
        model = infer_model(model)
        client: Any = getattr(model, "client", None)
        if hasattr(client, "max_retries"):
            client.max_retries = 0  # The client's own retries would delay the failover.
        # A chain of one prepares each request for its model, which the caller can't know in advance.
        self._model = FallbackModel(model, fallback_on=_never)

    async def request(self, messages: Any, settings: ModelSettings | None, parameters: Any) -> Any:
        with hiding_keys(keys_of(self._model)):
            response = await self._model.request(*_loaded(messages, settings, parameters))
        return JSON_CODEC.dump(ModelResponse, response)

    async def request_stream(
        self, messages: Any, settings: ModelSettings | None, parameters: Any
    ) -> AsyncGenerator[_Frame, None]:
        """Yields nothing before the model's first output, so that a failure until then fails over."""
        with hiding_keys(keys_of(self._model)):
            async with self._model.request_stream(*_loaded(messages, settings, parameters)) as stream:
                opening: _Frame | None = None
                async for event in stream:
                    if not isinstance(event, PartStartEvent | PartDeltaEvent):
                        continue  # The reader's stream derives the others.
                    if opening is None:
                        yield (opening := _state(stream))
                    yield {"event": JSON_CODEC.dump(ModelResponseStreamEvent, event)}
            yield _state(stream)


def _never(error: Exception) -> bool:
    return False


def _dumped(
    messages: _Messages, settings: ModelSettings | None, parameters: ModelRequestParameters
) -> tuple[Any, ModelSettings | None, Any]:
    try:
        data = JSON_CODEC.dump(_Messages, messages), JSON_CODEC.dump(ModelRequestParameters, parameters)
    except PydanticSerializationError as error:
        raise UnstorableValue(f"a route gets the messages and the tools' metadata as JSON: {error}") from None
    return data[0], settings, data[1]


def _loaded(
    messages: Any, settings: ModelSettings | None, parameters: Any
) -> tuple[_Messages, ModelSettings | None, ModelRequestParameters]:
    return JSON_CODEC.load(_Messages, messages), settings, JSON_CODEC.load(ModelRequestParameters, parameters)


def _state(stream: StreamedResponse) -> _Frame:
    return {
        "response": JSON_CODEC.dump(ModelResponse, stream.get()),
        "parameters": JSON_CODEC.dump(ModelRequestParameters, stream.model_request_parameters),
    }


class RouteModel(Model):
    """A model whose requests go to a route of `ModelCandidate`s, with its failover and shared health."""

    _answers_requests_itself = False  # As with `FallbackModel`, the one that answers picks the output mode.

    def __init__(self, route: ModelCandidate) -> None:
        super().__init__()
        self._name = route_name(route, "request", "request_stream")
        self._route = route

    @property
    def model_name(self) -> str:
        return self._name

    @property
    def system(self) -> str:
        return "forerun"

    def prepare_request(
        self, model_settings: ModelSettings | None, model_request_parameters: ModelRequestParameters
    ) -> tuple[ModelSettings | None, ModelRequestParameters]:
        return model_settings, model_request_parameters

    def prepare_messages(
        self, messages: _Messages, model_request_parameters: ModelRequestParameters | None = None
    ) -> _Messages:
        return messages

    async def request(
        self,
        messages: _Messages,
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        data = await self._route.request(*_dumped(messages, model_settings, model_request_parameters))
        response: ModelResponse = JSON_CODEC.load(ModelResponse, data)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: _Messages,
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse, None]:
        request = _dumped(messages, model_settings, model_request_parameters)
        async with aclosing(restartable(self._route.request_stream(*request))) as frames:
            opening = await anext(frames)
            parameters = JSON_CODEC.load(ModelRequestParameters, opening["parameters"])
            yield _RouteStream(parameters, JSON_CODEC.load(ModelResponse, opening["response"]), frames)


@dataclass
class _RouteStream(StreamedResponse):
    """A candidate's stream. `_latest` is its response as it began, and in the end the whole response."""

    _latest: ModelResponse
    _frames: AsyncGenerator[_Frame, None]

    async def _get_event_iterator(self) -> AsyncIterator[ModelResponseStreamEvent]:
        async for frame in self._frames:
            if self.cancelled:
                return
            if "event" in frame:
                self._parts_manager.apply_event(
                    event := JSON_CODEC.load(ModelResponseStreamEvent, frame["event"])
                )
                yield event
            else:
                self._latest = JSON_CODEC.load(ModelResponse, frame["response"])
                self._usage = self._latest.usage

    def get(self) -> ModelResponse:
        return super().get() if self._latest.state == "incomplete" else replace(self._latest)

    async def close_stream(self) -> None:
        """The frames end at the next one, or when the request's block does. A reader may be awaiting them."""

    @property
    def model_name(self) -> str:
        return self._latest.model_name or ""

    @property
    def provider_name(self) -> str | None:
        return self._latest.provider_name

    @property
    def provider_url(self) -> str | None:
        return self._latest.provider_url

    @property
    def timestamp(self) -> datetime:
        return self._latest.timestamp
