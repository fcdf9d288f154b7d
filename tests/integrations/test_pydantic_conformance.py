"""Pydantic AI's own suite for durable engines, on the testing kit."""

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import forerun as fr
from forerun.integrations.pydantic_ai import ForerunDurability


class Engine:
    name = "Forerun"

    def durability(self):
        return ForerunDurability()

    async def run(self, agent, prompt):
        @fr.workflow
        async def ask() -> str:
            return (await agent.run(prompt)).output

        self.workflow = ask
        return await self.report(await ask.start.aio())

    async def recover(self, run, *, after=None):
        """A fork replays the log as far as it keeps it, as a new holder does after a crash."""
        source = await fr.get_run.aio(run.id)
        steps = [step for step in await source.steps.aio() if step.status == "completed"]
        return await self.report(await source.fork.aio(None if after is None else steps[after].id))

    async def report(self, run):
        try:
            output = await run.result.aio()
        except fr.RunFailed as failure:
            output = failure.cause
        steps = await run.steps.aio()
        completed, failed = ([s.name for s in steps if s.status == each] for each in ("completed", "failed"))
        return EngineRun(run.id, output, units=completed, failed=failed)


class TestForerun(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, local, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine()
