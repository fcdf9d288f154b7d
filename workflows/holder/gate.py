"""The run-ahead gate: could anyone else's write change what the code does next?

A step's result may reach the code before it is committed. Another writer's event can then land before it
in the log, where a replay will meet it first. That is harmless only while nothing waits for such an event.
"""

from typing import NamedTuple

from forerun.workflows.vm.vm import VM

# A timer that is due within this many seconds, clock skew included, could fire among unconfirmed writes.
DUE_WINDOW = 0.1


class OutOfBandObservation(NamedTuple):
    """What is open at one boundary. Cancels, wake-ups and attributes aren't here: see docs/guarantees.md."""

    observed_hook_count: int  # hooks and suspensions that code waits on, and tokens that await a verdict
    unobserved_hook_count: int  # their payloads are only buffered
    abort_signal_hook_count: int  # code reads `.aborted` without awaiting, so each counts
    external_step_count: int  # awaited children, and other requests that the store answers
    wait_due: bool

    @property
    def inert(self) -> bool:
        """True if nothing from outside can change the run's next decision, so that it may run ahead."""
        return not (
            self.observed_hook_count
            or self.abort_signal_hook_count
            or self.external_step_count
            or self.wait_due
        )


def observe(vm: VM, now: float) -> OutOfBandObservation:
    hooks = vm.hooks
    return OutOfBandObservation(
        len(hooks.observed) + len(hooks.claims) + len(vm.suspensions.open),
        len(hooks.open) - len(hooks.observed),
        vm.aborts.open,
        len(vm.requests.open),
        bool(vm.timers.open) and vm.next_due() <= now + DUE_WINDOW,
    )
