"""anyio in workflow code, and signals that reach a workflow from outside its log."""

import asyncio
import inspect
import subprocess
import sys
import threading

import anyio
import pytest

import forerun as fr

pytestmark = pytest.mark.usefixtures("local")


@fr.step
async def echo(value):
    return value


@fr.step
async def hang():
    await asyncio.Event().wait()


def run_of(body):
    @fr.workflow
    async def caller():
        return await body()

    return caller.start()


def test_a_task_group_with_streams_and_limiters():
    async def body():
        send, receive = anyio.create_memory_object_stream(1)
        limiter = anyio.CapacityLimiter(2)

        async def produce(number, *, task_status=anyio.TASK_STATUS_IGNORED):
            task_status.started(number)
            async with limiter:
                await anyio.sleep(60 * number)
                await send.send(await echo(number))

        with send, receive:
            async with anyio.create_task_group() as group:
                first = await group.start(produce, 0)
                for number in range(1, 5):
                    group.start_soon(produce, number)
                return first, [await receive.receive() for _ in range(5)]

    assert run_of(body).result() == (0, [0, 1, 2, 3, 4])


async def in_anyio_group():
    async with anyio.create_task_group() as group:
        group.start_soon(hang)
        group.start_soon(hang)


async def in_asyncio_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(hang())


async def with_cleanup():
    try:
        await hang()
    finally:
        await anyio.sleep_forever()  # The scope is still cancelled, so this is too.


async def with_checkpoints():
    try:
        await in_asyncio_group()
    finally:
        await anyio.lowlevel.checkpoint_if_cancelled()


@pytest.mark.parametrize(
    "inside",
    [hang, in_anyio_group, in_asyncio_group, with_cleanup, with_checkpoints, lambda: asyncio.gather(hang())],
)
def test_a_deadline_cancels_a_running_step(inside):
    async def body():
        with anyio.move_on_after(0.03) as scope:
            await inside()
        return scope.cancelled_caught, asyncio.current_task().cancelling(), await echo("after")

    run = run_of(body)
    assert run.result(timeout=20) == (True, 0, "after")
    assert {step.status for step in run.steps() if step.name == "hang"} == {"cancelled"}


def test_a_shield_lets_a_step_clean_up_and_fail_after_raises():
    async def body():
        done = []
        with pytest.raises(TimeoutError), anyio.fail_after(0.03):
            try:
                await hang()
            finally:
                with anyio.CancelScope(shield=True):
                    done.append(await echo("cleaned"))
                done.append(await echo("never"))
        return done

    assert run_of(body).result(timeout=20) == ["cleaned"]


def test_a_scope_that_cancels_itself_stops_at_the_next_checkpoint():
    async def body():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await anyio.lowlevel.checkpoint()
            return "went on"
        return "stopped"

    assert run_of(body).result() == "stopped"


def test_scopes_are_cancelled_in_the_order_of_their_making():
    async def body():
        order = []

        async def wait(number):
            try:
                with anyio.CancelScope():
                    await anyio.Event().wait()
            finally:
                order.append(number)

        async with anyio.create_task_group() as group:
            for number in range(30):
                group.start_soon(wait, number)
            await echo(0)
            group.cancel_scope.cancel()
        return order

    assert run_of(body).result() == list(range(30))


def test_many_deadlines_cost_a_few_cancellations_each():
    async def one():
        with anyio.move_on_after(0.03):
            try:
                await hang()
            finally:
                cancellations = asyncio.current_task().cancelling()
        return await echo(cancellations)

    assert max(run_of(lambda: asyncio.gather(*(one() for _ in range(50)))).result(timeout=20)) <= 3


def test_a_run_is_cancelled_inside_a_task_group():
    run = run_of(in_anyio_group)
    with pytest.raises(fr.WaitTimeout):
        run.result(timeout=0.05)
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result(timeout=20)


def test_a_thread_is_refused_before_it_starts_and_works_in_a_step():
    called = threading.Event()
    with pytest.raises(fr.RunFailed, match="can't use threads"):
        run_of(lambda: anyio.to_thread.run_sync(called.set)).result()
    assert not called.is_set()

    @fr.step
    async def threaded():
        return await anyio.to_thread.run_sync(int, "7")

    assert run_of(threaded).result() == 7


@pytest.mark.subprocess_without_ray
def test_anyio_may_be_imported_first_by_the_workflow():
    program = """if True:
        import forerun as fr

        @fr.workflow
        async def late():
            import anyio
            try:
                await anyio.to_thread.run_sync(print, "ran")
            except fr.DefinitionError:
                return "refused"

        with fr.testing.local():
            print(late.run())
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "refused\n"


SHARED = {
    "event": (asyncio.Event, lambda it: it.set(), lambda it: it.wait()),
    "anyio event": (anyio.Event, lambda it: it.set(), lambda it: it.wait()),
    "task": (
        lambda: asyncio.create_task(asyncio.Event().wait()),
        lambda it: it.cancel(),
        lambda it: asyncio.wait([it]),
    ),
    "queue": (asyncio.Queue, lambda it: it.put_nowait(1), lambda it: it.get()),
    "future": (
        lambda: asyncio.get_running_loop().create_future(),
        lambda it: it.set_result(1),
        lambda it: it,
    ),
}


@pytest.mark.parametrize("kind", SHARED)
@pytest.mark.parametrize("waits_first", [True, False])
def test_a_step_that_wakes_its_workflow_is_refused(kind, waits_first):
    make, signal, wait = SHARED[kind]

    async def body():
        shared = make()

        @fr.step
        async def waker():
            signal(shared)

        call = asyncio.create_task(waker())
        if not waits_first:
            await call
        await wait(shared)

    with pytest.raises(fr.RunStalled, match="woke this workflow through an Event"):
        run_of(body).result(timeout=20)


def test_steps_may_share_an_event_among_themselves():
    async def body():
        shared = asyncio.Event()
        assert inspect.iscoroutinefunction(shared.wait)

        @fr.step
        async def waker():
            shared.set()

        return await asyncio.gather(fr.step(shared.wait)(), waker())

    assert run_of(body).result(timeout=20) == [True, None]
