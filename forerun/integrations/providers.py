"""What an agent's model call does about its provider's errors, and how it reaches a route."""

import os
import re
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar

from forerun.errors import InvalidInput
from forerun.routes.route import Route
from forerun.workflows.failover.classify import carried, classify
from forerun.workflows.failover.errors import AfterOutputError
from forerun.workflows.failover.verdicts import Disposition

F = TypeVar("F")
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSWORD")
_SHORTEST_SECRET = 12  # A shorter value, such as a local server's "none", would match ordinary words.


def is_refusal(error: BaseException) -> bool:
    """Whether a provider would refuse the same request again, as for a bad key or a plain 400."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_refusal, error.exceptions))
    if found := carried(error):  # It is only the error of a route's last candidate, and another may recover.
        return found.disposition is Disposition.TERMINAL
    found = classify(error, time.time())
    return found.disposition is not Disposition.RETRYABLE and found.kind not in (
        "unclassified",
        "unavailable",
    )


def route_name(route: object, *methods: str) -> str:
    """The name of a route that is to be an agent's model. Its candidates must have these methods."""
    if not isinstance(route, Route):
        raise InvalidInput(f"a model is made of what forerun.route returned: got a {type(route).__name__}")
    if not all(hasattr(route, method) for method in methods):
        raise InvalidInput(f"the candidates of {route!r} must be ModelCandidates")
    return route._plan.name


async def restartable(frames: AsyncGenerator[F, None]) -> AsyncGenerator[F, None]:
    """A route's stream, which raises its own error if it breaks off, so that the step is retried.

    That is safe for an agent, which acts only on a whole response. The run's readers get a retraction.
    """
    try:
        async with aclosing(frames):
            async for frame in frames:
                yield frame
        return
    except AfterOutputError as broken:
        error = broken.error or broken
    raise error


@contextmanager
def hiding_keys(keys: Iterable[object] = ()) -> Iterator[None]:
    """Blanks these keys, and the environment's, in an error that passes, since errors are stored.

    Some gateways repeat a wrong key in their refusal, and an HTTP client quotes a header that it can't send.
    """
    try:
        yield
    except Exception as error:
        named = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name.upper()))
        texts = {key.strip() for key in (*keys, *named) if isinstance(key, str)}
        if secrets := sorted((each for each in texts if len(each) >= _SHORTEST_SECRET), key=len)[::-1]:
            _blank(error, re.compile("|".join(map(re.escape, secrets))), set())
        raise


def _blank(value: Any, secret: re.Pattern[str], seen: set[int]) -> Any:
    """Changes exceptions in place, and returns a clean copy of any other value."""
    if isinstance(value, str):
        return secret.sub("***", value) if secret.search(value) else value
    if isinstance(value, bytes):
        return _blank(value.decode("latin-1"), secret, seen).encode("latin-1")
    if type(value) in (list, tuple):
        return type(value)(_blank(each, secret, seen) for each in value)
    if type(value) is dict:
        return {name: _blank(each, secret, seen) for name, each in value.items()}
    if isinstance(value, BaseException) and id(value) not in seen:
        seen.add(id(value))
        value.args = _blank(value.args, secret, seen)
        vars(value).update(_blank(vars(value), secret, seen))
        _blank([value.__cause__, value.__context__, getattr(value, "exceptions", ())], secret, seen)
    elif isinstance(body := getattr(value, "_content", None), bytes):  # It is an HTTP client's response.
        value._content = _blank(body, secret, seen)
    return value
