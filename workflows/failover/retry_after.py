"""How long a provider asks its callers to wait."""

import math
from datetime import UTC, timedelta
from email.utils import parsedate_to_datetime
from numbers import Real

from forerun.workflows.failover.responses import ErrorResponse

MAX_RETRY_AFTER = 3600.0
_MILLISECOND_HEADERS = ("retry-after-ms", "x-amz-retry-after", "grpc-retry-pushback-ms")


def requested_wait(response: ErrorResponse, now: float) -> float | None:
    """Seconds, from the first readable source. The more precise sources come first."""
    headers = response.headers
    asked: list[object] = [_from_milliseconds(headers.get(name, "")) for name in _MILLISECOND_HEADERS]
    asked.append(headers.get("retry-after"))
    asked += [str(detail.get("retryDelay")).removesuffix("s") for detail in response.details]
    return next(filter(None, (parse_retry_after(value, now) for value in asked)), None)


def parse_retry_after(value: object, now: float, cap: float = math.inf) -> float | None:
    """Seconds to wait, from seconds or an HTTP date. None if that is past, negative or unreadable."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, str | Real):
        return None
    try:
        wait = float(value)
    except (ValueError, OverflowError):
        try:
            date = parsedate_to_datetime(str(value))
            wait = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
        except (ValueError, OverflowError):
            return None
    return min(wait, cap) if 0 < wait < math.inf else None


def _from_milliseconds(text: str) -> float | None:
    try:
        return float(text) / 1000
    except ValueError:
        return None
