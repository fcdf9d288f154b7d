"""Explains where a replay's code and its log disagree."""

from forerun.errors import Divergence
from forerun.storage.model import events as ev
from forerun.storage.model.requests import Start
from forerun.workflows.define.definition import defined
from forerun.workflows.vm.core import Core
from forerun.workflows.vm.decisions import contrast, describe
from forerun.workflows.vm.digests import changed_arguments, digest_of_call


def excuse_arguments(vm: Core, logged: ev.StepEvent | ev.Decision) -> None:
    """Raises, unless an upgrade has let the code make this call with other arguments."""
    if logged.at > vm.leeway.other_arguments_until:
        raise divergence(vm, logged.position, logged)
    vm.excused[logged.position] = logged


def divergence(vm: Core, position: str, logged: ev.Event | str, more: str = "") -> Divergence:
    """The error for a position where the log has `logged` and the code has something else."""
    made: list[ev.Event] = [each for each in vm.unwritten.values() if each.position == position]
    if call := vm.open_calls.get(position):
        made.append(ev.StepEvent(vm.wall, position, call.step.name, call.digest, call.failed + 1))
    made.sort(key=lambda each: type(each) is not type(logged))
    if made and not isinstance(logged, str):
        sides = contrast(logged, made[0], vm.log_format, _changed_arguments(vm, logged, made[0]))
    else:
        ended = f"ended already, with {describe(vm.ending)}" if vm.ending else "nothing"
        in_log = logged if isinstance(logged, str) else describe(logged)
        sides = f"{in_log}, but the code has {describe(made[0]) if made else ended}"
    return Divergence(f"at position {position} the log has {sides}{more}")


def _changed_arguments(vm: Core, logged: ev.Event, made: ev.Event) -> str:
    match logged, made:
        case ev.StepEvent(digest=digest), ev.StepEvent(position=position):
            call = vm.open_calls[position]
            return changed_arguments(digest, call.args.encoded(), call.step.fn)
        case ev.Requested(request=Start() as old), ev.Requested(request=Start() as new):
            return changed_arguments(digest_of_call(old.args), new.args, defined.get(new.workflow))
    return ""
