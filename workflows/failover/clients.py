"""Reads the errors of HTTP clients, model SDKs and Ray by their shape, without importing any of them."""

import json
from typing import Any

from forerun.workflows.failover.verdicts import status_kind

_HTTPX = {
    "TimeoutException": "timeout",
    "UnsupportedProtocol": "misconfigured",
    "InvalidURL": "misconfigured",
    "LocalProtocolError": "misconfigured",
    "TransportError": "transport",
    "DecodingError": "transport",
}
_SDK = {"APITimeoutError": "timeout", "APIConnectionError": "transport", "CredentialsError": "misconfigured"}

# Package, then class name. The most derived class with an entry decides.
_CLASS_KINDS = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "openai": _SDK,
    "anthropic": _SDK,
    "requests": {
        "ConnectTimeout": "timeout",
        "Timeout": "timeout",
        "ConnectionError": "transport",
        "ChunkedEncodingError": "transport",
        "ContentDecodingError": "transport",
        "RetryError": "transport",
        "MissingSchema": "misconfigured",
        "InvalidSchema": "misconfigured",
        "InvalidURL": "misconfigured",
    },
    "aiohttp": {
        "ServerTimeoutError": "timeout",
        "ClientConnectionError": "transport",
        "ClientPayloadError": "transport",
        "InvalidURL": "misconfigured",
        "NonHttpUrlClientError": "misconfigured",
    },
    "ray": {"RayActorError": "transport", "ObjectLostError": "transport", "TaskCancelledError": "cancelled"},
    "http": {"IncompleteRead": "transport"},
    "socket": {"gaierror": "transport"},
    "asyncio": {"CancelledError": "cancelled", "IncompleteReadError": "transport"},
    "builtins": {
        "TimeoutError": "timeout",
        "ConnectionError": "transport",
        "NotImplementedError": "unsupported",
    },
}

_QUOTA_CODES = {
    "insufficient_quota",
    "insufficient_credits",
    "insufficient_balance",
    "quota_exceeded",
    "billing_error",
    "billing_hard_limit_reached",
    "billing_not_active",
}
# Matched at the start only: a refusal may quote the prompt, and a prompt must never open a circuit.
_QUOTA_MESSAGES = ("your credit balance is too low", "you exceeded your current quota")

# An error event in a stream follows a 200, so only its type says what happened.
_EVENT_KINDS = {
    "invalid_request_error": "request",
    "not_found_error": "request",
    "request_too_large": "request",
    "authentication_error": "auth",
    "permission_error": "auth",
    "rate_limit_error": "rate_limit",
    "rate_limit_exceeded": "rate_limit",
}
_MAX_BODY = 65_536


def read_kind(error: BaseException) -> str | None:
    kind, detail = status_kind(read_status(error)), _detail(error)
    names = [str(detail.get("code")), str(detail.get("type"))]
    if kind is None and detail and _is_error_event(error):
        code = detail.get("code")
        kind = status_kind(code if isinstance(code, int) else None)
        kind = kind or next((_EVENT_KINDS[name] for name in names if name in _EVENT_KINDS), "server")
    if kind is None:
        return _class_kind(error)
    spent = _QUOTA_CODES.intersection(names) or str(detail.get("message")).lower().startswith(_QUOTA_MESSAGES)
    return "quota" if spent else kind


def read_status(error: BaseException) -> int | None:
    for holder in (error, _attribute(error, "response")):
        for name in ("status_code", "status"):
            if isinstance(status := _attribute(holder, name), int) and 100 <= status < 600:
                return int(status)
    return None


def read_retry_after(error: BaseException) -> object:
    for holder in (error, _attribute(error, "response")):
        if callable(items := _attribute(_attribute(holder, "headers"), "items")):
            for name, value in items():
                if str(name).lower() == "retry-after":
                    return value
    return None


def _class_kind(error: BaseException) -> str | None:
    for base in type(error).__mro__:
        if kind := _CLASS_KINDS.get(base.__module__.partition(".")[0], {}).get(base.__name__):
            return kind
    return None


def _is_error_event(error: BaseException) -> bool:
    names = {base.__name__ for base in type(error).__mro__}
    return "APIError" in names and "APIResponseValidationError" not in names


def _detail(error: BaseException) -> dict[str, Any]:
    """The error object in the response's body, if that has been read."""
    body = _attribute(error, "body")
    # `content` would read a streamed response from the network, which can block for ever.
    content = _attribute(_attribute(error, "response"), "_content")
    if body is None and isinstance(content, bytes) and len(content) <= _MAX_BODY:
        try:
            body = json.loads(content)
        except (ValueError, RecursionError):
            return {}
    if not isinstance(body, dict):
        return {}
    return inner if isinstance(inner := body.get("error"), dict) else body


def _attribute(holder: object, name: str) -> Any:
    try:
        return getattr(holder, name, None)
    except Exception:  # a property of a half-built error must not hide the error itself
        return None
