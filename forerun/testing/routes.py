"""The backend of routes under test."""

import asyncio

from forerun.routes.backends.in_process import InProcess
from forerun.storage.admin.routes import save_route
from forerun.testing.engine import LocalEngine


class LocalBackend(InProcess):
    """Runs candidates on the local engine's loop and clock."""

    def __init__(self, engine: LocalEngine) -> None:
        super().__init__(engine.access, engine.loop, "testing.local() has no Ray")
        self._engine = engine
        self.mocks = engine.mocks

    def now(self) -> float:
        return self._engine.now()

    async def sleep(self, seconds: float) -> None:
        until = self.now() + seconds
        await asyncio.sleep(0)
        self._engine.skipped += max(until - self.now(), 0.0)

    def reset(self, route: str, key: str) -> None:
        with self._lock:
            self._board(route).reset(key)
            self._save(route)

    def _save(self, route: str) -> None:
        self._access.call(save_route, route, self._boards[route].router.export())
