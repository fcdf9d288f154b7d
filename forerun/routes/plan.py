"""A route's definition, checked."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from forerun.checks import check_name
from forerun.errors import DefinitionError, InvalidInput
from forerun.routes.candidates import Candidate
from forerun.workflows.define.retry import Retry
from forerun.workflows.failover.classify import Classifier
from forerun.workflows.failover.health import HealthPolicy, Observer, Policies, check_rule, policy_of
from forerun.workflows.failover.router import replicas_of


@dataclass(frozen=True, eq=False)
class RoutePlan:
    """The arguments of `forerun.route`. Making one checks them."""

    name: str
    candidates: Mapping[str, Candidate[Any]]
    retry: Retry | None
    step_retry: Retry | None
    health: Policies
    timeout: float | None
    classify: Classifier | None
    observe: Observer | None
    is_output: Callable[[Any], bool] | None
    speculative: bool

    def __post_init__(self) -> None:
        check_name(self.name, "a route's name")
        for name, each in self.candidates.items():
            if not isinstance(each, Candidate):
                raise DefinitionError(
                    f"{name!r} must be a forerun.candidate(...): got a {type(each).__name__}"
                )
        for name in ("retry", "step_retry"):
            if not isinstance(value := getattr(self, name), Retry | None):
                raise InvalidInput(f"{name} must be a forerun.Retry: got {value!r}")
        for name in ("classify", "observe", "is_output"):
            check_rule(getattr(self, name), name)
        if self.timeout == 0:
            raise InvalidInput("timeout must be above zero, or None for no limit")
        self.policies()

    def counts(self) -> dict[str, int]:
        return {name: each.replicas for name, each in self.candidates.items()}

    def replicas(self) -> Iterator[tuple[str, Candidate[Any]]]:
        """Each health key with its candidate, in order."""
        for group in replicas_of(self.counts()):
            yield from ((replica.key, self.candidates[replica.candidate]) for replica in group)

    def policies(self) -> dict[str, HealthPolicy]:
        return {key: policy_of(self.health, key) for key, _ in self.replicas()}
