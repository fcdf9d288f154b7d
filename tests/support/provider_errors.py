"""Errors in the form that providers send them, by the client that speaks to each, with their right kinds."""

from typing import NamedTuple

from providers import Reply


class Refusal(NamedTuple):
    kind: str
    reply: Reply
    wait: float | None = None


def openai(kind, status, message, code=None):
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return Refusal(kind, Reply(status=status, body={"error": error}))


def anthropic(kind, status, message, type="invalid_request_error"):
    return Refusal(kind, Reply(status=status, error={"type": type, "message": message}))


def gemini(kind, status, name, message, wait=None, in_a_list=False, **details):
    listed = [{"@type": f"type.googleapis.com/google.rpc.{type}", **each} for type, each in details.items()]
    body = {"error": {"code": status, "message": message, "status": name, "details": listed}}
    return Refusal(kind, Reply(status=status, body=[body] if in_a_list else body), wait)


def gemini_limit(kind, period, **options):
    return gemini(
        kind,
        429,
        "RESOURCE_EXHAUSTED",
        SPENT,
        wait=36.5,
        QuotaFailure={"violations": [{"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel-FreeTier"}]},
        RetryInfo={"retryDelay": "36.5s"},
        **options,
    )


def ollama(kind, status, message):
    return Refusal(kind, Reply(status=status, body={"error": message}))


def bedrock(kind, status, name, message):
    return Refusal(kind, Reply(status=status, body={"message": message}, headers={"x-amzn-ErrorType": name}))


SPENT = "You exceeded your current quota, please check your plan and billing details."
QUOTED = (
    "Bad prompt: 'insufficient_quota. Your credit balance is too low. API key not valid. prompt is too long'"
)

REFUSALS = {
    "openai": [
        openai("quota", 429, SPENT, "insufficient_quota"),
        openai("quota", 429, SPENT),
        openai("quota", 400, "Billing hard limit has been reached", "billing_hard_limit_reached"),
        openai("rate_limit", 429, "Rate limit reached for m on tokens per min", "rate_limit_exceeded"),
        openai("auth", 401, "Incorrect API key provided: test.", "invalid_api_key"),
        openai(
            "unknown_model", 404, "The model `m` does not exist or you do not have access", "model_not_found"
        ),
        openai("unknown_model", 400, "The model `m` has been decommissioned", "model_decommissioned"),
        openai(
            "unknown_model", 404, "The API deployment for this resource does not exist.", "DeploymentNotFound"
        ),
        openai("unknown_model", 404, "The model `m` does not exist.", 404),
        openai(
            "too_long", 400, "Your input exceeds the context window of this model.", "context_length_exceeded"
        ),
        openai("too_long", 400, "This model's maximum context length is 4096 tokens.", 400),
        openai("request", 404, "No such File object: model.jsonl"),
        openai("request", 400, "model is required"),
        openai("request", 400, QUOTED),
    ],
    "anthropic": [
        anthropic("quota", 400, "Your credit balance is too low to access the Anthropic API."),
        anthropic("quota", 400, "You have reached your specified workspace API usage limits."),
        anthropic(
            "quota", 400, "You have reached your specified API usage limits. You will regain access on"
        ),
        anthropic("auth", 401, "invalid x-api-key", "authentication_error"),
        anthropic("unknown_model", 404, "model: claude-2.0", "not_found_error"),
        anthropic("too_long", 413, "Request exceeds the maximum size", "request_too_large"),
        anthropic("too_long", 400, "prompt is too long: 210000 tokens > 200000 maximum"),
        anthropic("server", 529, "Overloaded", "overloaded_error"),
        anthropic("request", 400, "model: Field required"),
        anthropic("request", 400, QUOTED),
    ],
    "genai": [
        gemini("auth", 400, "INVALID_ARGUMENT", "API key expired. Please renew the API key."),
        gemini(
            "auth", 400, "INVALID_ARGUMENT", "API Key not found.", ErrorInfo={"reason": "API_KEY_INVALID"}
        ),
        gemini("auth", 400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
        gemini("rate_limit", 429, "RESOURCE_EXHAUSTED", SPENT),
        gemini_limit("rate_limit", "Minute", in_a_list=True),
        gemini_limit("rate_limit", "Minute"),
        gemini("quota", 429, "RESOURCE_EXHAUSTED", "Your project has exceeded its monthly spending cap."),
        gemini_limit("quota", "Day"),
        gemini("unknown_model", 404, "NOT_FOUND", "models/m is not found for API version v1beta"),
        gemini("too_long", 400, "INVALID_ARGUMENT", "The input token count (9) exceeds the maximum number"),
        gemini("server", 503, "UNAVAILABLE", "The model is overloaded. Please try again later."),
        gemini("request", 400, "INVALID_ARGUMENT", QUOTED),
    ],
    "ollama": [
        ollama("unknown_model", 404, 'model "m" not found, try pulling it first'),
        ollama("unknown_model", 404, "model 'm' not found"),
        ollama("too_long", 500, "the input length exceeds the context length"),
        ollama("server", 500, "model requires more system memory than is available"),
        ollama("request", 400, QUOTED),
    ],
    "botocore": [
        bedrock(
            "rate_limit", 429, "ThrottlingException", "Too many tokens, please wait before trying again."
        ),
        bedrock("rate_limit", 400, "ThrottlingException", "Rate exceeded"),
        bedrock("server", 503, "ServiceUnavailableException", "Bedrock is unable to process your request."),
        bedrock("server", 424, "ModelErrorException", "The system encountered an unexpected error."),
        bedrock("quota", 400, "ServiceQuotaExceededException", "The request exceeds the service quota."),
        bedrock("auth", 403, "UnrecognizedClientException", "The security token is invalid."),
        bedrock("unknown_model", 400, "ValidationException", "The provided model identifier is invalid."),
        bedrock(
            "unknown_model", 404, "ResourceNotFoundException", "This model version has reached the end of"
        ),
        bedrock("too_long", 400, "ValidationException", "Input is too long for requested model."),
        bedrock(
            "too_long",
            400,
            "ValidationException",
            "The model returned the following errors: prompt is too long",
        ),
        bedrock("request", 400, "ValidationException", QUOTED),
    ],
}

_TYPED_EVENTS = [
    ("server", {"type": "overloaded_error", "message": "Overloaded"}),
    ("rate_limit", {"type": "rate_limit_error", "message": "no"}),
    ("request", {"type": "invalid_request_error", "message": "no"}),
    ("too_long", {"type": "invalid_request_error", "code": "context_length_exceeded", "message": "no"}),
    ("quota", {"code": 402, "message": "no"}),
    ("server", "the upstream went away"),
]
EVENTS = {
    "openai": _TYPED_EVENTS,
    "anthropic": _TYPED_EVENTS,
    "genai": [
        ("server", {"code": 503, "status": "UNAVAILABLE", "message": "no"}),
        ("rate_limit", {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": SPENT}),
        ("request", {"code": 400, "status": "INVALID_ARGUMENT", "message": "no"}),
        ("malformed", "the upstream went away"),
    ],
    "ollama": [
        ("server", "an error was encountered while running the model: unexpected EOF"),
        ("too_long", "the input length exceeds the context length"),
    ],
    "botocore": [
        ("rate_limit", {"type": "throttlingException", "message": "no"}),
        ("server", {"type": "serviceUnavailableException", "message": "no"}),
        ("server", {"type": "modelStreamErrorException", "message": "no"}),
        ("request", {"type": "validationException", "message": "no"}),
    ],
}
