"""Carries a workflow's requests through its own log, which keeps each outcome for a replay."""

import asyncio
from collections.abc import Sequence
from typing import NoReturn

from forerun.errors import DefinitionError
from forerun.storage.model.requests import AnyRequest, Outcome, WorkflowRequest
from forerun.workflows.vm.core import Core
from forerun.workflows.vm.requests import Requests


class InWorkflow:
    """The mode of a call that a workflow's own code makes. It has no client, and can't read the store."""

    __slots__ = ("vm",)

    address = None  # A handle that a workflow makes belongs to the store of whoever uses it.

    def __init__(self, vm: Core) -> None:
        self.vm = vm

    async def exchange(self, requests: Sequence[AnyRequest]) -> list[Outcome]:
        vm, allowed = self.vm, [each for each in requests if isinstance(each, WorkflowRequest)]
        if len(allowed) != len(requests):
            refuse_call()
        waiters = [vm.part(Requests).ask(request) for request in allowed]
        return [await waiters[0]] if len(waiters) == 1 else await asyncio.gather(*waiters)


def refuse_call() -> NoReturn:
    raise DefinitionError("a workflow can't make this call, as a replay would differ. Make it in a step")
