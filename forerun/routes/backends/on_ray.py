"""Routes on the engine's Ray."""

from dataclasses import replace
from typing import Any

from forerun.actors.cluster.address import Address
from forerun.actors.cluster.store_access import StoreAccess
from forerun.actors.routing.candidate_actor import Blueprint
from forerun.actors.routing.candidate_links import ActorLink, NamedLink
from forerun.actors.routing.router_actor import RouterLink, ask_router, router_actor
from forerun.client.pickling import routes
from forerun.client.setup import as_stored
from forerun.routes.backends.base import Backend
from forerun.routes.candidates import Candidate
from forerun.routes.plan import RoutePlan
from forerun.workflows.code import snapshot
from forerun.workflows.failover.caller import Send
from forerun.workflows.failover.health import HealthPolicy
from forerun.workflows.failover.link import Link
from forerun.workflows.vm.calls import encode_as


class OnRay(Backend):
    """`environment` is the id of the caller's, which its candidates get."""

    def __init__(self, address: Address, access: StoreAccess, environment: str) -> None:
        self._address, self._access, self._environment = address, access, environment

    def links(self, plan: RoutePlan) -> dict[str, Link]:
        return {key: self._link(plan, key, each) for key, each in plan.replicas()}

    def sender(self, plan: RoutePlan) -> Send:
        link = RouterLink(self._address, plan.name)
        _policies(plan)  # A policy that can't be pickled is refused now.
        return lambda report: link.report(_policies(plan), report)

    def reset(self, route: str, key: str) -> None:
        ask_router(self._address, route, "reset", key)

    def router(self, route: str) -> Any:
        ask_router(self._address, route, "health")
        return router_actor(self._address, route)

    def _link(self, plan: RoutePlan, key: str, each: Candidate[Any]) -> Link:
        if each.actor_name is not None:
            return NamedLink(each.actor_name, each.namespace, plan.timeout)
        code = as_stored(routes.code_of(each, plan.classify), self._address)
        blueprint = Blueprint(
            plan.name,
            key,
            code.version,
            snapshot.reference(each.cls),
            encode_as([list(each.args), each.kwargs], "the constructor's arguments of the candidate", key),
            routes.for_candidate(plan.classify),
            routes.name_of(plan.classify),
            each.needs,
            each.runtime_env,
            each.idle_after,
            self._environment,
        )
        return ActorLink(
            self._address,
            self._access,
            blueprint,
            code.data,
            timeout=plan.timeout,
            start_timeout=each.start_timeout,
            is_last=key.partition("#")[0] == [*plan.candidates][-1],
        )


def _policies(plan: RoutePlan) -> dict[str, HealthPolicy]:
    return {
        key: replace(policy, backoff=routes.for_router(policy.backoff)) if policy.backoff else policy
        for key, policy in plan.policies().items()
    }
