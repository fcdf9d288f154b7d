"""The value that a run shows to the outside. A replay sets it again, so the log needn't have it."""

from typing import Any

from forerun.workflows.vm.calls import encode_as
from forerun.workflows.vm.core import require_vm


class State:
    """What the code has last passed to `set_state`, until the VM's driver takes it."""

    def __init__(self) -> None:
        self.unsaved: bytes | None = None

    def take(self) -> bytes:
        """A value that was replaced before this never reaches the store."""
        data, self.unsaved = self.unsaved, None
        assert data is not None
        return data


def set_state(value: Any) -> None:
    """Makes a copy of this value what `run.state()` returns, once all that it rests on is committed."""
    vm = require_vm("set_state()")
    vm.part(State).unsaved = encode_as(value, "the state of the workflow", vm.fn.__qualname__, outline=True)
