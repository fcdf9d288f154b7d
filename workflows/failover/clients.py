"""Knows the errors that clients and Ray raise when no readable response came, without importing them."""

from json import JSONDecodeError
from traceback import walk_tb

from forerun.workflows.failover.responses import class_names

_HTTPX = {
    "TimeoutException": "timeout",
    "UnsupportedProtocol": "misconfigured",
    "InvalidURL": "misconfigured",
    "LocalProtocolError": "misconfigured",
    "TransportError": "transport",
    "DecodingError": "transport",
}
_SDK = {
    "APITimeoutError": "timeout",
    "APIConnectionError": "transport",
    "APIResponseValidationError": "malformed",
    "CredentialsError": "misconfigured",
}

# Package, then class name. The most derived class with an entry decides.
_CLASS_KINDS = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "openai": _SDK,
    "anthropic": _SDK,
    "google": {
        **_SDK,
        "UnknownApiResponseError": "malformed",
        "TransportError": "transport",
        "RefreshError": "auth",
        "DefaultCredentialsError": "misconfigured",
    },
    # These cover its errors that hold no HTTP status, such as an error event in a stream.
    "pydantic_ai": {
        "ModelRateLimitError": "rate_limit",
        "ModelQuotaExceededError": "quota",
        "ModelUnavailableError": "server",
        "ModelServerError": "server",
        "ModelTimeoutError": "timeout",
        "ModelRequestTimeout": "timeout",
        "ModelEmptyResponseError": "malformed",
        "ModelInvalidResponseError": "malformed",
        "ModelConnectionError": "transport",
        "ModelContextWindowExceededError": "too_long",
        "ModelAuthenticationError": "auth",
        "ModelNotFoundError": "unknown_model",
        "ModelFeatureUnsupportedError": "unsupported",
        "ModelRequestRejectedError": "request",
    },
    "botocore": {
        "ConnectTimeoutError": "timeout",
        "ReadTimeoutError": "timeout",
        "ConnectionError": "transport",
        "HTTPClientError": "transport",
        "IncompleteReadError": "transport",
        "ParserError": "malformed",
        "ResponseParserError": "malformed",
        "NoCredentialsError": "misconfigured",
        "PartialCredentialsError": "misconfigured",
        "NoRegionError": "misconfigured",
        "CredentialRetrievalError": "auth",
        "TokenRetrievalError": "auth",
        "SSOError": "auth",
    },
    # botocore lets these through from an event stream.
    "urllib3": {"ReadTimeoutError": "timeout", "ProtocolError": "transport", "SSLError": "transport"},
    "requests": {
        "ConnectTimeout": "timeout",
        "Timeout": "timeout",
        "ConnectionError": "transport",
        "ChunkedEncodingError": "transport",
        "ContentDecodingError": "transport",
        "RetryError": "transport",
        "JSONDecodeError": "malformed",
        "MissingSchema": "misconfigured",
        "InvalidSchema": "misconfigured",
        "InvalidURL": "misconfigured",
    },
    "aiohttp": {
        "ServerTimeoutError": "timeout",
        "ClientConnectionError": "transport",
        "ClientPayloadError": "transport",
        "ContentTypeError": "malformed",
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

_JSON_CLIENTS = {"httpx", "httpx2", "aiohttp", "openai", "anthropic", "google", "ollama"}
_REPLY_FIELDS = {"choices", "output_text", "content"}


def failure_kind(error: BaseException) -> str | None:
    for package, name in class_names(error):
        if kind := _CLASS_KINDS.get(package, {}).get(name):
            return kind
    return "malformed" if _is_malformed_reply(error) else None


def _is_malformed_reply(error: BaseException) -> bool:
    """Clients let their parsers' errors through. The same error from the user's own parsing is a bug."""
    module = _raised_in(error)
    package = module.partition(".")[0]
    if isinstance(error, JSONDecodeError | UnicodeDecodeError):
        return package in _JSON_CLIENTS
    if ("pydantic_core", "ValidationError") in class_names(error):
        # These two clients validate requests too, and the title is the name of the class that was refused.
        return package in ("ollama", "google") and getattr(error, "title", "").endswith("Response")
    if not isinstance(error, AttributeError) or not isinstance(error.obj, str):
        return False
    if error.name in _REPLY_FIELDS:
        # Given a gateway's web page, the OpenAI and Anthropic clients return its text in place of a reply.
        return error.obj[:100].lstrip().lower().startswith(("<!doctype html", "<html"))
    # Google's client takes every error event for an object, and trips over one that is a string.
    return error.name == "get" and module == "google.genai._api_client"


def _raised_in(error: BaseException) -> str:
    """The module that raised the error, or that called the parser that did."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in walk_tb(error.__traceback__)]
    return next(
        (name for name in reversed(modules) if name.partition(".")[0] not in ("json", "pydantic")), ""
    )
