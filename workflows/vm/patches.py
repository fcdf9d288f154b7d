"""`patched`: lets one piece of code follow an old log, and then do something new."""

from collections import Counter

from forerun.checks import check_name
from forerun.storage.model.events import Patched
from forerun.workflows.vm.core import Core, require_vm


class Patches:
    """Answers `patched` for one run.

    A holder reads a log once, from its start, so it can't know which code wrote the events that come next.
    The check before an upgrade therefore counts the false answers, and the run's `Leeway` passes that on.
    """

    def __init__(self) -> None:
        self.is_in_old_stretch = False  # Only a check sets it.
        self.false_answers = Counter[str]()
        self._in_force: set[str] = set()

    def answer(self, vm: Core, name: str) -> bool:
        if name not in self._in_force:
            known = vm.leeway.unpatched.get(name)
            if self.is_in_old_stretch if known is None else self.false_answers[name] < known:
                self.false_answers[name] += 1
                return False
            self._in_force.add(name)
            vm.decide(Patched(vm.wall, name, self.false_answers[name]))
        return True


def patched(name: str) -> bool:
    """False while replaying a stretch of log that older code wrote, and true from then on."""
    vm = require_vm("patched()")
    return vm.part(Patches).answer(vm, check_name(name, "a patch's name"))
