"""Finds a provider's error response in a client's exception, without importing the client."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

_MAX_BODY = 65_536


@dataclass(frozen=True, slots=True)
class ErrorResponse:
    """One form for what HTTP, AWS and gRPC providers say when they refuse a call."""

    status: int | None  # None for gRPC, and for most errors that arrive within a stream
    headers: Mapping[str, str]  # Names are in lower case.
    codes: tuple[str, ...] = ()  # the provider's names for the error, in lower case, most specific first
    message: str = ""
    details: tuple[Mapping[str, Any], ...] = ()  # Google's RetryInfo, ErrorInfo and QuotaFailure, as JSON


def read_response(error: BaseException) -> ErrorResponse | None:
    """None if the error holds no refusal, as when the connection failed."""
    classes = class_names(error)
    if ("grpc", "RpcError") in classes:
        return _from_grpc(error)
    if ("botocore", "ClientError") in classes:
        return _from_aws(error, in_stream=("botocore", "EventStreamError") in classes)
    if ("google", "GoogleAPICallError") in classes:
        return _from_google_cloud(error)
    if ("ollama", "ResponseError") in classes:
        return _from_body(_status(error, "status_code"), {}, {"error": _attribute(error, "error")})
    response = _attribute(error, "response")
    headers = _headers(_attribute(error, "headers") or _attribute(response, "headers"))
    status = _status(error, "status_code", "status") or _status(response, "status_code", "status")
    body = _attribute(error, "body")
    if ("google", "APIError") in classes and body is None:
        status, body = _status(error, "code") or status, _attribute(error, "details")
    if status is not None:
        return _from_body(status, headers, _read_body(response) if body is None else body)
    # An SDK raises a stream's error event as an APIError, although the response's status was 200.
    names = {name for _, name in classes}
    if body is not None and "APIError" in names and "APIResponseValidationError" not in names:
        return _from_body(None, {}, body)
    return None


def class_names(error: BaseException) -> list[tuple[str, str]]:
    """The package and name of each of the error's classes, most derived first."""
    return [(str(base.__module__).partition(".")[0], base.__name__) for base in type(error).__mro__]


def _from_grpc(call: Any) -> ErrorResponse | None:
    if not callable(_attribute(call, "code")):  # A bare RpcError has no status.
        return None
    trailers: dict[str, str] = {}
    with suppress(AttributeError):  # An error that was stored has its status but not its metadata.
        trailers = _headers(dict(call.trailing_metadata() or ()))
    return ErrorResponse(None, trailers, _codes(call.code().name), _text(call.details()))


def _from_aws(error: BaseException, in_stream: bool) -> ErrorResponse | None:
    response = _mapping(_attribute(error, "response"))
    fault, metadata = _mapping(response.get("Error")), _mapping(response.get("ResponseMetadata"))
    # botocore gives every error event the status 400, whatever went wrong.
    status = None if in_stream else _error_status(metadata.get("HTTPStatusCode"))
    if status is None and not in_stream:
        return None
    headers = _headers(metadata.get("HTTPHeaders"))
    return ErrorResponse(status, headers, _codes(fault.get("Code")), _text(fault.get("Message")))


def _from_google_cloud(error: BaseException) -> ErrorResponse | None:
    """google-api-core wraps either an HTTP response or a gRPC call, whose details it has parsed."""
    response = _attribute(error, "response")
    if (found := _from_grpc(response)) is None:
        body = _read_body(response) or _attribute(error, "message")
        status = _status(error, "code")
        return _from_body(status, _headers(_attribute(response, "headers")), body) if status else None
    delays = [_attribute(detail, "retry_delay") for detail in _items(_attribute(error, "details"))]
    details = tuple({"retryDelay": delay.ToJsonString()} for delay in delays if delay is not None)
    return replace(found, codes=_codes(_attribute(error, "reason")) + found.codes, details=details)


def _from_body(status: int | None, headers: Mapping[str, str], body: object) -> ErrorResponse:
    if isinstance(body, list) and body:  # Gemini wraps some errors in a list
        body = body[0]
    fault = _mapping(body).get("error") or body
    if not isinstance(fault, Mapping):
        return ErrorResponse(status, headers, message=_text(fault))
    details = tuple(map(_mapping, _items(fault.get("details"))))
    reasons = [detail.get("reason") for detail in details]
    aws_type = headers.get("x-amzn-errortype", "").partition(":")[0]
    codes = _codes(*reasons, fault.get("code"), fault.get("type"), fault.get("status"), aws_type)
    message = _text(fault.get("message") or fault.get("detail"))
    return ErrorResponse(status or _error_status(fault.get("code")), headers, codes, message, details)


def _read_body(response: object) -> object:
    # The public `content` would read a streamed response from the network, which can block for ever.
    content = _attribute(response, "_content")
    if not isinstance(content, bytes) or len(content) > _MAX_BODY:
        return None
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return content.decode(errors="replace")


def _status(holder: object, *names: str) -> int | None:
    return next(filter(None, (_error_status(_attribute(holder, name)) for name in names)), None)


def _error_status(value: object) -> int | None:
    return int(value) if isinstance(value, int) and 400 <= value < 600 else None


def _headers(headers: object) -> dict[str, str]:
    items = _attribute(headers, "items")
    return {str(name).lower(): str(value) for name, value in items()} if callable(items) else {}


def _codes(*values: object) -> tuple[str, ...]:
    return tuple(value.lower() for value in values if isinstance(value, str) and value)


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _attribute(holder: object, name: str) -> Any:
    try:
        return getattr(holder, name, None)
    except Exception:  # A property of a half-built error must not hide the error itself.
        return None
