"""Reads what a command is given: JSON, durations, a workflow and its arguments."""

import importlib
import inspect
import json
import math
import os
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from forerun.client.workflow import Workflow
from forerun.storage.errors import DefinitionError, ForerunError, InvalidArguments, InvalidInput
from forerun.workflows.annotations import adapter, explain
from forerun.workflows.definition import parameters_of

_SECONDS_IN = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def read_json(word: str) -> Any:
    """`word` is JSON, `@FILE`, or `-` for standard input."""
    if not _names_a_source(word):
        return parse_json(word, "the value", """ (text needs double quotes inside the shell's: '"yes"')""")
    if word == "-":
        return parse_json(sys.stdin.buffer.read(), "standard input")
    try:
        return parse_json(Path(word[1:]).read_bytes(), word[1:])
    except OSError as error:
        raise InvalidInput(f"{word[1:]} can't be read: {error.strerror}") from None


def _names_a_source(word: str) -> bool:
    return word == "-" or word.startswith("@")


def parse_json(source: str | bytes, what: str, advice: str = "") -> Any:
    try:
        # Given bytes, this reads UTF-8, UTF-16 and UTF-32, with or without a byte order mark.
        return json.loads(
            source, parse_float=_finite, parse_constant=_refuse_constant, object_pairs_hook=_unique_keys
        )
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{what} is not UTF-8 or UTF-16 at byte {error.start}. Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} is not JSON: {error}{advice}") from None


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text[:40]} is too large for a float")
    return number


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON number")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the key {key!r} twice")
        found[key] = value
    return found


def read_duration(word: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", word):
        return float(match[1]) * _SECONDS_IN[match[2]]
    raise InvalidInput(f"a duration is a number and s, m, h, d or w, such as 30d: got {word!r}")


def read_pairs(words: Sequence[str]) -> dict[str, str]:
    for word in words:
        if "=" not in word:
            raise InvalidInput(f"an attribute is NAME=VALUE: got {word!r}")
    return dict(word.split("=", 1) for word in words)


def load_workflow(target: str) -> Workflow[Any, Any]:
    """`target` is `FILE.py:NAME` or `MODULE:NAME`. Where there is one workflow, the name may be left out."""
    place, _, name = target.rpartition(":") if ":" in target else (target, "", "")
    module = _import_file(Path(place)) if place.endswith(".py") else _import(place, os.getcwd())
    workflows = {key: each for key, each in vars(module).items() if isinstance(each, Workflow)}
    if not name and len(workflows) == 1:
        (name,) = workflows
    if name not in workflows:
        fault = f"{place} has no workflow {name!r}" if name else f"name a workflow, as {place}:NAME"
        raise InvalidInput(f"{fault}. It has {', '.join(workflows) or 'none'}")
    return workflows[name]


def _import_file(path: Path) -> ModuleType:
    """As run actors will: under its file's name, with its folder on the path."""
    if not path.is_file():
        raise InvalidInput(f"there is no file {path}")
    if "." not in path.stem and path.stem not in sys.stdlib_module_names:
        module = _import(path.stem, os.path.abspath(path.parent))
        if os.path.realpath(getattr(module, "__file__", None) or "") == os.path.realpath(path):
            return module
    raise DefinitionError(f"{path} can't be imported under the name {path.stem!r}. Rename the file")


def _import(name: str, folder: str) -> ModuleType:
    sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except ForerunError:
        raise
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == "<module>"]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise DefinitionError(f"importing {name} failed{place}: {type(error).__name__}: {error}") from None


def read_arguments(workflow: Workflow[Any, Any], words: Sequence[str]) -> inspect.BoundArguments:
    """Each word is the next argument, or `NAME=VALUE` for the parameter of that name."""
    parameters = parameters_of(workflow.fn)
    signature = parameters.signature
    takes_any_name = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    args, kwargs = [], {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (equals and name.isidentifier() and (takes_any_name or name in signature.parameters)):
            args.append(word)
        elif name in kwargs:
            raise InvalidArguments(f"{workflow.name}: the argument {name!r} is given twice")
        else:
            kwargs[name] = text
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidArguments(f"{workflow.name}{signature}: {error}") from None
    for name, given in bound.arguments.items():
        try:
            bound.arguments[name] = _read_parameter(given, parameters.types[name])
        except ValueError as error:
            reason = error if isinstance(error, InvalidInput) else explain(error)
            raise InvalidArguments(f"{workflow.name}: wrong argument {name!r}: {reason}") from None
    return bound


def _read_parameter(given: str | tuple[str, ...] | dict[str, str], kind: Any) -> Any:
    if isinstance(given, tuple):
        return tuple(_read_value(word, kind.__args__[0]) for word in given)
    if isinstance(given, dict):
        return {name: _read_value(word, kind.__args__[1]) for name, word in given.items()}
    return _read_value(given, kind)


def _read_value(word: str, kind: Any) -> Any:
    """JSON if the type takes that, and otherwise text, as for a path, a date or an enum."""
    if kind is str:
        return word
    checker = adapter(kind)
    if _names_a_source(word):
        if kind is not Any:
            with suppress(ValueError):
                return checker.validate_python(word)
        return checker.validate_json(json.dumps(read_json(word)))
    try:
        return checker.validate_json(word)
    except ValueError:
        if word.lstrip().startswith(("{", "[")):
            with suppress(ValueError):
                if kind is not Any:
                    return checker.validate_python(word)
            raise  # it was meant as JSON, so this is the error to show
    return checker.validate_python(word)
