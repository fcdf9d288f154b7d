"""The VM by itself: events go in, commands come out, and its phase follows."""

import asyncio
from types import SimpleNamespace

import forerun as fr
from forerun.storage.codec.values import decode
from forerun.storage.model import events as ev
from forerun.workflows.vm.core import VMPhase
from forerun.workflows.vm.vm import VM

NO_BLOBS = SimpleNamespace(fetch=None)  # Every value here is small.


@fr.step
async def echo(value):
    return value


@fr.workflow
async def leaves_a_task():
    stray = asyncio.create_task(echo("stray"))
    await asyncio.sleep(5)
    return stray.done()


def first_event():
    with fr.testing.local():
        return leaves_a_task.start().history()[0]


def feed(vm, event):
    with vm:
        vm.feed(event)


def test_a_run_passes_through_each_phase():
    vm = VM(lambda: leaves_a_task.fn, NO_BLOBS)
    started = first_event()
    vm.set_clock(started.at)
    assert vm.phase is VMPhase.NEW

    feed(vm, started)
    (timer,), (call,) = vm.take_decisions(), vm.take_changed_calls()
    assert (vm.phase, vm.next_due(), call.step) == (VMPhase.RUNNING, timer.due, echo)
    assert not (vm.take_decisions() or vm.take_changed_calls() or vm.take_due_timers())

    vm.set_clock(timer.due)
    (fired,) = vm.take_due_timers()
    feed(vm, fired)
    assert (vm.phase, vm.ending, list(vm.take_changed_calls())) == (VMPhase.WINDING_UP, None, [call])

    feed(vm, ev.StepCancelled(timer.due, call.position, echo.name, call.digest, 1))
    assert (vm.phase, decode(vm.ending.value)) == (VMPhase.ENDED, False)
    vm.close()
    assert vm.phase is VMPhase.CLOSED


def test_closing_a_running_vm_deletes_no_attribute():
    vm = VM(lambda: leaves_a_task.fn, NO_BLOBS)
    feed(vm, first_event())
    names = set(vars(vm)), set(vars(vm.core))
    vm.close()
    assert (set(vars(vm)), set(vars(vm.core))) == names
    assert (vm.phase, vm.ending, vm.calls.count) == (VMPhase.CLOSED, None, 1)
    assert not vm.take_changed_calls()
