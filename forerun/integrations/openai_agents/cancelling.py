"""Makes a cancelled agent wait for its tools, so that a workflow can't compensate for one that still runs.

The SDK cancels its own tasks and leaves without them. It has no public way to change that.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from agents import RunResultStreaming
from agents.run_internal.tool_execution import _FunctionToolBatchExecutor

from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.patching import wrap

_Method = Callable[..., Awaitable[Any]]


def apply() -> None:
    wrap(ExitStack(), _FunctionToolBatchExecutor, "execute", _execute_batch)
    wrap(ExitStack(), RunResultStreaming, "_finish_stream_cleanup", _finish_stream)


async def _execute_batch(original: _Method, batch: _FunctionToolBatchExecutor) -> Any:
    try:
        return await original(batch)
    except (Exception, asyncio.CancelledError):
        await _wait_for(*(each.invoke_task for each in batch.task_states.values()))
        raise


async def _finish_stream(original: _Method, result: RunResultStreaming, *, cancelled: bool) -> None:
    await original(result, cancelled=cancelled)
    if cancelled:
        await _wait_for(result.run_loop_task)


async def _wait_for(*tasks: asyncio.Task[Any] | None) -> None:
    if current_vm() and (running := [task for task in tasks if task and not task.done()]):
        await asyncio.wait(running)
