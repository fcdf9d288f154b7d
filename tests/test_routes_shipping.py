"""What a route prepares for Ray's actors. No Ray is started."""

from dataclasses import dataclass

from route_models import Echo

import forerun as fr
from forerun.actors.home import Home
from forerun.routes import shipping
from forerun.routes.on_ray import OnRay


@dataclass
class Ladder:
    rungs: list

    def __call__(self, failure):
        return self.rungs[failure]


def test_a_backoff_need_not_be_hashable():
    assert shipping.for_router(Ladder([1, 30]))(1) == 30


def test_only_the_last_name_waits_for_a_restart_when_a_candidate_is_listed_twice():
    twin = fr.candidate(Echo, "twin").options(replicas=2)
    links = OnRay(Home("memory:"), None, None).links(fr.route("twins", {"a": twin, "b": twin})._plan)
    assert [key for key, link in links.items() if link._is_last] == ["b#0", "b#1"]
