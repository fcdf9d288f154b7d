"""What `random`, `uuid4` and `os.urandom` do in workflow code.

A draw derives from the log's secret nonce, the task's coming position, the calls that led to it, and how many
draws came that way at that position. So code that a replay skips, such as the filling of a cache, shifts no
other draw. After `random.seed` the user's own draws share one sequence, and the rest stay out of it.
"""

import inspect
import os
import random
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from itertools import count, takewhile
from random import Random
from types import FrameType
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from forerun.workflows.code.sources import is_users
from forerun.workflows.vm.call_paths import (
    call_path,
    callee_of,
    is_in_log_line,
    workflow_caller,
    workflow_frames,
)
from forerun.workflows.vm.core import Core, current_vm
from forerun.workflows.vm.loop import refusal, this_thread
from forerun.workflows.vm.patching import redirect, wrap
from forerun.workflows.vm.seeding import Loans, Seeded

_WAYS_TO_THE_SYSTEM = frozenset({*secrets.__all__, *random.__all__, "urandom", "uuid7"})
_TAKING_CHARGE = "seed", "getstate", "setstate"  # Code that calls one of these expects a single sequence.


class _Site(NamedTuple):
    """Where workflow code is drawing."""

    vm: Core
    position: str
    frames: list[FrameType]
    path: str
    sources: dict[tuple[str, str], Any]  # what the task has drawn from at this position, by kind and path

    def next_secret(self, kind: str) -> str:
        number = next(self.sources.setdefault((kind, self.path), count()))
        return self.vm.derive(f"{kind}/{self.path}/{number}", self.position)

    def generator(self) -> Random:
        if (key := ("generator", self.path)) not in self.sources:
            self.sources[key] = Random(self.next_secret("random"))
        found: Random = self.sources[key]
        return found


def _site() -> _Site | None:
    if not (vm := current_vm()) or (frames := workflow_frames(skip=2)) is None:
        return None
    scope, position = vm.loop.scope(), vm.loop.coming_position()
    if scope.draws is None or scope.draws[0] != position:
        scope.draws = position, {}
    return _Site(vm, position, frames, call_path(vm, frames), scope.draws[1])


def _drawing(real: Any) -> Callable[..., Any]:
    name = real.__name__

    def draw(*args: Any, **kwargs: Any) -> Any:
        if this_thread.loop is None or (site := _site()) is None:
            return real(*args, **kwargs)
        generator, call = _source(site, name)
        result = getattr(generator, name)(*args, **kwargs)
        if name in _TAKING_CHARGE:
            _take_charge(site, name, generator, call)
        return result

    return draw


def _take_charge(site: _Site, name: str, generator: Random, call: str) -> None:
    """Settles what later draws come from, now that this generator was seeded, or its state taken or set."""
    vm, earlier, state = site.vm, site.vm.seeded, generator.getstate()
    if name == "getstate" and call:
        vm.loans = vm.loans or Loans()
        vm.loans.lend(state, earlier)
    elif name == "getstate":
        vm.seeded = earlier or Seeded(generator, call)
        vm.seeded.save(state)
    elif name == "setstate" and vm.loans and state in vm.loans:
        vm.seeded = vm.loans.take_back(state, for_good=("borrowed", call) in site.sources)
    else:
        vm.seeded = Seeded(generator, call)
        if name == "setstate" and earlier:
            vm.seeded.resume(earlier)


def _source(site: _Site, name: str) -> tuple[Random, str]:
    """What a function of `random` acts on here. If a library calls it, this also names the user's call.

    A library that takes the state means to put it back, so it borrows a generator and leaves the run's alone.
    """
    vm, seeded = site.vm, site.vm.seeded
    inside = list(takewhile(lambda frame: not _is_users(vm, frame), site.frames))
    is_aside = bool(inside) or (name not in _TAKING_CHARGE and is_in_log_line(site.frames))
    if not is_aside or vm.log_format < 3:  # Earlier releases had one sequence for all.
        return seeded.sequence if seeded else site.generator(), ""
    call = f"{site.position}/{call_path(vm, site.frames[len(inside) :])}"
    if borrowed := site.sources.get(("borrowed", call)):
        return borrowed, call
    if seeded is None:
        generator = site.generator()
    elif seeded.seeder == call and name != "getstate":
        generator = seeded.sequence
    else:
        generator = seeded.branch(site.path if is_in_log_line(site.frames) else call_path(vm, inside))
    if name == "getstate":
        site.sources["borrowed", call] = generator
    return generator, call


def _is_users(vm: Core, frame: FrameType) -> bool:
    module = frame.f_globals
    is_the_workflow_s = module is getattr(inspect.unwrap(vm.fn), "__globals__", None)
    return is_the_workflow_s or is_users(module.get("__name__", ""), module)


def _refusing_the_user(real: Callable[[int], bytes]) -> Callable[[int], bytes]:
    """Only the user's own calls are refused. A library's, also a compiled one's, are mostly harmless."""

    def urandom(size: int, /) -> bytes:
        if (vm := current_vm()) and vm.log_format >= 3 and (frame := workflow_caller(skip=1)):
            module, callee = frame.f_globals, callee_of(frame)
            if callee in _WAYS_TO_THE_SYSTEM and is_users(module.get("__name__", ""), module):
                raise refusal(f"the system's randomness, which {callee}() reads")
        return real(size)

    return urandom


FUNCTIONS: dict[tuple[Any, str], Callable[[Any], Any]] = {
    **{(vars(random)["_inst"], name): _drawing for name in random.__all__ if name.islower()},
    (import_module(os.name), "urandom"): _refusing_the_user,
}


def apply(undo: ExitStack) -> None:
    """Patches what is written in Python. `FUNCTIONS` lists the rest."""
    redirect(undo, uuid4, _uuid4_stub, _uuid4)
    wrap(undo, Random, "seed", _seed)


def _uuid4_stub(*, _forerun: Any) -> Any:
    return _forerun()


def _uuid4(original: Callable[[], UUID]) -> UUID:
    return original() if (site := _site()) is None else UUID(site.next_secret("uuid4"), version=4)


def _seed(original: Callable[..., None], generator: Random, a: Any = None, version: int = 2) -> None:
    """A `Random()` with no seed would take one from the system."""
    original(generator, site.next_secret("seed") if a is None and (site := _site()) else a, version)
