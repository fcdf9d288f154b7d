"""`router`: a route's health, and its router actor."""

from typing import TYPE_CHECKING, Any

from forerun.client.operations import Method, Operation
from forerun.client.setup import current
from forerun.errors import InvalidInput, NotFound
from forerun.routes.backends.choice import find_backend
from forerun.routes.plan import RoutePlan
from forerun.routes.route import Route
from forerun.storage.admin.routes import load_route
from forerun.workflows.failover.health import HealthState

if TYPE_CHECKING:
    from ray.actor import ActorHandle


class RouterHandle:
    """A handle on a route's router, which tracks the health of its candidates."""

    def __init__(self, plan: RoutePlan) -> None:
        self._name = plan.name
        self._keys = [key for key, _ in plan.replicas()]

    def __repr__(self) -> str:
        return f"<router of {self._name}>"

    @Method
    def health(self) -> Operation[dict[str, HealthState]]:
        """Each key's state. It is read from the store, so this starts no engine."""
        try:
            states = (yield lambda: current().access.call(load_route, self._name))["states"]
        except NotFound:  # There is no store yet.
            states = {}
        return {key: HealthState(**states.get(key, {})) for key in self._keys}

    @Method
    def reset(self, key: str) -> Operation[None]:
        """Forgets a key's failures and cooldown. Callers hear of it within a second."""
        if key not in self._keys:
            raise NotFound(f"the route has no key {key!r}: its keys are {', '.join(self._keys)}")
        yield lambda: find_backend().reset(self._name, key)

    @Method
    def actor(self) -> Operation["ActorHandle[Any]"]:
        """The router's Ray actor. This starts an engine if the store has none."""
        actor: ActorHandle[Any] = yield lambda: find_backend().router(self._name)
        return actor


def router(route: object) -> RouterHandle:
    """A handle for reading and resetting the health of what `forerun.route` returned."""
    if not isinstance(route, Route):
        raise InvalidInput(f"router takes what forerun.route returned: got a {type(route).__name__}")
    return RouterHandle(route._plan)
