"""What a route prepares for Ray's actors. No Ray is started."""

from dataclasses import dataclass
from functools import partial

import pytest
from route_models import Echo

import forerun as fr
from forerun.actors.cluster.address import Address
from forerun.client.pickling import routes
from forerun.routes.backends.on_ray import OnRay

HOME = Address("memory:")


@dataclass
class Ladder:
    rungs: list

    def __call__(self, failure):
        return self.rungs[failure]


def test_a_backoff_need_not_be_hashable():
    assert routes.for_router(Ladder([1, 30]))(1) == 30


def test_only_the_last_name_waits_for_a_restart_when_a_candidate_is_listed_twice():
    twin = fr.candidate(Echo, "twin").options(replicas=2)
    links = OnRay(HOME, None, None).links(fr.route("twins", {"a": twin, "b": twin})._plan)
    assert [key for key, link in links.items() if link._is_last] == ["b#0", "b#1"]


def blueprints(name="a", classify=None, argument="x", **options):
    route = fr.route("llm", {name: fr.candidate(Echo, argument).options(**options)}, classify=classify)
    return [link._blueprint for link in OnRay(HOME, None, None).links(route._plan).values()]


def rule(statuses, error):
    return None


def closure(statuses):
    return lambda error, unrelated=object(): rule(statuses, error)  # noqa: B008


@pytest.mark.parametrize(
    "make", [closure, Ladder, partial(partial, rule), lambda codes: Ladder(codes).__call__]
)
def test_actors_are_shared_only_if_their_classifiers_hold_the_same_values(make):
    first, same, other = (blueprints(classify=make({code, KeyError}))[0].name(HOME) for code in (1, 1, 2))
    assert first == same != other


def test_a_new_version_replaces_its_candidates_old_replicas_and_nobody_elses():
    (lone,), pair = blueprints(), blueprints(replicas=2)
    edited = blueprints(argument="y", replicas=3)
    everyone = [lone, *pair, *edited, *blueprints("a-b"), *blueprints("b")]
    assert [each for each in everyone if pair[0].replaces(HOME, each.name(HOME))] == [lone, *edited]
    assert [each for each in everyone if lone.replaces(HOME, each.name(HOME))] == [*pair, *edited]
