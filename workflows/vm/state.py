"""The value that a run shows to the outside. A replay sets it again, so the log needn't have it."""

from typing import Any

from forerun.storage.model.rows import STATE
from forerun.workflows.vm.calls import encode_as
from forerun.workflows.vm.core import Core, require_vm


class State:
    """What the code has last passed to `set_state`, until the VM's driver takes it."""

    def __init__(self, vm: Core) -> None:
        self._vm = vm
        self.unsaved: bytes | None = None

    def take(self) -> tuple[str, bytes]:
        """Its name and its stored form. A value that was replaced before this never reaches the store."""
        data, self.unsaved = self.unsaved, None
        assert data is not None
        return STATE, self._vm.shrink(data)


def set_state(value: Any) -> None:
    """Makes a copy of this value what `run.state()` returns, once all that it rests on is committed."""
    vm = require_vm("set_state()")
    vm.part(State).unsaved = encode_as(value, "the state of the workflow", vm.fn.__qualname__)
