"""The documented limits on names, counts and sizes, and the checks that enforce them."""

from collections.abc import Iterable, Mapping

from forerun.errors import InvalidInput, LimitExceeded

NAME_BYTES = 255
ATTRIBUTES = 64
ATTRIBUTE_BYTES = 2048
SUSPENSION_BYTES = 1 << 20
UNJUDGED_ANSWERS = 16
CHECKPOINT_BYTES = 16 << 20
STEPS = 1_000_000
VALUE_BYTES = 256 << 20

plain_text = str.__str__  # as the log gives it back; `str()` would give an enum member's name


def value_too_large(size: int, bound: str = "") -> LimitExceeded:
    """The error for an oversized value. `bound` goes before the size, as in "at least "."""
    return LimitExceeded(
        f"The value takes {bound}{size:,} bytes, and the limit is {VALUE_BYTES:,} ({VALUE_BYTES >> 20} MiB). "
        "Keep it elsewhere and pass its address."
    )


def check_name(text: object, what: str) -> str:
    """Checks an id, a token, a key or the like, and returns it as a plain `str`."""
    if text == "":
        raise InvalidInput(f"{what} can't be empty")
    return _check_text(text, what, NAME_BYTES)


def check_attributes(values: Mapping[str, str | None]) -> None:
    """Checks the count, names and values of a change to a run's attributes."""
    if not isinstance(values, Mapping):
        raise InvalidInput(f"attributes map names to strings: got a {type(values).__name__}")
    _check_count(len(values))
    for key, value in values.items():
        check_name(key, "an attribute's name")
        if value is not None:
            _check_text(value, f"attribute {key!r}", ATTRIBUTE_BYTES)


def attribute_names_after(names: Iterable[str], values: Mapping[str, str | None]) -> set[str]:
    """Checks a change to attributes with these names."""
    check_attributes(values)
    after = {name for name in (*names, *values) if values.get(name, "") is not None}
    _check_count(len(after))
    return after


def _check_count(count: int) -> None:
    if count > ATTRIBUTES:
        raise LimitExceeded(f"a run can have {ATTRIBUTES} attributes, and this makes {count}")


def _check_text(text: object, what: str, limit: int) -> str:
    if not isinstance(text, str):
        raise InvalidInput(f"{what} must be a string, not {type(text).__name__}")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} can't contain a lone surrogate") from None
    if size > limit:
        raise LimitExceeded(f"{what} is {size} bytes, and the limit is {limit}")
    if "\0" in text:
        raise InvalidInput(f"{what} can't contain NUL")
    return plain_text(text)
