"""What a hook with a reply type gives the code."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from forerun.errors import DefinitionError

T = TypeVar("T", covariant=True)
R = TypeVar("R", contravariant=True)


class Request(Generic[T, R]):
    """A message's `value`, and the way to answer its sender."""

    __slots__ = ("_answer", "value")

    def __init__(self, value: T, answer: Callable[[Any], None]) -> None:
        self.value = value
        self._answer: Callable[[Any], None] | None = answer

    def __repr__(self) -> str:
        return f"Request({self.value!r})"

    def reply(self, value: R) -> None:
        """The caller gets this once it is committed. The reply to a plain `send` goes nowhere."""
        if self._answer is None:
            raise DefinitionError("a request takes one reply, and this one has had it")
        self._answer(value)
        self._answer = None
