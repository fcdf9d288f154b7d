"""Lists of parameters in SQL, such as those of `IN (...)`."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
_LONGEST = 512


def marks_for(values: Sized) -> str:
    return ",".join("?" * len(values))


def in_lists(values: Iterable[T]) -> Iterator[tuple[str, list[T]]]:
    """Yields each list's `?` marks and its parameters.

    A list repeats its last value until its length is a power of two. Otherwise every length would be a
    statement of its own, and they would crowd the others out of a connection's prepared statements.
    """
    values = iter(values)
    while some := list(islice(values, _LONGEST)):
        length = 1 << (len(some) - 1).bit_length()
        some += some[-1:] * (length - len(some))
        yield marks_for(some), some
