"""What a provider's error response means: its kind, and whether and when to try again."""

import re
from dataclasses import replace

from forerun.workflows.failover.responses import ErrorResponse
from forerun.workflows.failover.retry_after import requested_wait
from forerun.workflows.failover.verdicts import Classification, Disposition, status_kind


def _by_code(**kinds: str) -> dict[str, str]:
    return {code: kind for kind, codes in kinds.items() for code in codes.lower().split()}


# Providers send these under statuses that say something else, most often 400, so they outrank the status.
_DECISIVE_CODES = _by_code(
    quota="""insufficient_quota insufficient_credits insufficient_balance quota_exceeded billing_error
        billing_hard_limit_reached billing_not_active BILLING_DISABLED ServiceQuotaExceededException""",
    auth="""invalid_api_key API_KEY_INVALID API_KEY_EXPIRED AccessDeniedException ExpiredToken
        ExpiredTokenException InvalidSignatureException UnrecognizedClientException""",
    unknown_model="model_not_found model_decommissioned DeploymentNotFound",
    too_long="context_length_exceeded exceed_context_size_error request_too_large",
    rate_limit="Throttling ThrottlingException ProvisionedThroughputExceededException RequestLimitExceeded",
    server="ModelErrorException ModelStreamErrorException",
)

# gRPC errors and a stream's error events have no HTTP status, so these stand in for it.
_STATUS_CODES = _by_code(
    request="""invalid_request_error not_found_error invalid_prompt ValidationException
        INVALID_ARGUMENT NOT_FOUND ALREADY_EXISTS FAILED_PRECONDITION OUT_OF_RANGE""",
    auth="authentication_error permission_error UNAUTHENTICATED PERMISSION_DENIED",
    rate_limit="rate_limit_error rate_limit_exceeded RESOURCE_EXHAUSTED",
    conflict="ABORTED",
    transport="UNAVAILABLE",
    timeout="DEADLINE_EXCEEDED",
    unsupported="UNIMPLEMENTED",
    cancelled="CANCELLED",
)

# Where a provider has no code for a fault, only its message tells. Each pattern is matched at the message's
# start, because a refusal may go on to quote the prompt, and a prompt must never open a circuit.
_MESSAGES = {
    "quota": (
        r"your credit balance is too low",  # Anthropic
        r"you have reached your specified (workspace )?api usage limits",  # Anthropic
        r"your (project|billing account) has exceeded its (monthly )?spending cap",  # Gemini
        r"your prepayment credits are depleted",  # Gemini
    ),
    "auth": (
        r"api key (not valid|expired)",  # Gemini
        r"incorrect api key provided",  # OpenAI and servers that imitate it
    ),
    "unknown_model": (
        r"(the )?model \S+ (does not exist|not found|has been (deprecated|decommissioned))",  # vLLM, Ollama
        r"the provided model identifier is invalid",  # Bedrock
        r"invocation of model id \S+ with on-demand throughput",  # Bedrock
        r"request for unknown model",  # Triton
    ),
    "too_long": (
        r"prompt is too long",  # Anthropic
        r"input length and `max_tokens` exceed context limit",  # Anthropic
        r"input is too long",  # Bedrock
        r"the input token count (\(\d+\) )?exceeds the maximum",  # Gemini
        r"(the|your) input (length )?exceeds the context",  # Ollama, OpenAI
        r"this (model|endpoint)'s maximum (context|prompt) length",  # OpenAI, vLLM
        r"'max_tokens' or 'max_completion_tokens' is too large: \d+\. this model's maximum context",  # vLLM
        r"(\w+: )?(sent|received) message larger than max",  # gRPC
    ),
}
_BEDROCK_PREFIX = "the model returned the following errors: "
_MAX_MESSAGE = 500
# A 404 is about the model if the model is its subject. Any other may be about a file that the call names.
_ABOUT_THE_MODEL = r"(access denied\. )?(the |this |publisher )?models?[ :/]"


def classify_response(response: ErrorResponse, now: float) -> Classification:
    kind, advice = _kind(response), _retry_advice(response)
    if kind == "request" and advice:
        kind = "retry_requested"
    found = Classification.of(kind, response.status, requested_wait(response, now))
    if advice is False and found.disposition is Disposition.RETRYABLE:
        return replace(found, disposition=Disposition.FAILOVER)
    return found


def _kind(response: ErrorResponse) -> str:
    codes, message = response.codes, response.message[:_MAX_MESSAGE].lower().removeprefix(_BEDROCK_PREFIX)
    for kind, patterns in _MESSAGES.items():
        if any(re.match(pattern, message) for pattern in patterns):
            return kind
    if decisive := _first_known(codes, _DECISIVE_CODES):
        return decisive
    if "resource_exhausted" in codes:
        # Gemini words every limit as a spent quota. Only the details tell a day's from a minute's.
        return "quota" if _is_daily_limit(response) else "rate_limit"
    if message.startswith("you exceeded your current quota"):
        return "quota"
    missing = response.status in (404, 410) or "not_found" in codes or "not_found_error" in codes
    if missing and re.match(_ABOUT_THE_MODEL, message):
        return "unknown_model"
    return status_kind(response.status) or _first_known(codes, _STATUS_CODES) or "server"


def _first_known(codes: tuple[str, ...], kinds: dict[str, str]) -> str | None:
    return next((kinds[code] for code in codes if code in kinds), None)


def _is_daily_limit(response: ErrorResponse) -> bool:
    return any("PerDay" in str(detail.get("violations")) for detail in response.details)


def _retry_advice(response: ErrorResponse) -> bool | None:
    """Whether the provider says to repeat the call, if it says."""
    if response.headers.get("grpc-retry-pushback-ms", "").startswith("-"):
        return False
    return {"true": True, "false": False}.get(response.headers.get("x-should-retry", "").lower())
