"""Which runs a listing or a count is of, and that as conditions in SQL."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple, Self, get_args

from forerun import checks
from forerun.errors import InvalidInput
from forerun.storage.db.in_lists import marks_for
from forerun.storage.model.rows import Status

STATUSES: tuple[Status, ...] = get_args(Status)
ENDED = ("completed", "failed", "cancelled")
# A query can use one of the two indexes of statuses only if it repeats that index's condition.
IS_OPEN, IS_UNHAPPY = "ended_at IS NULL", "status IN ('failed', 'cancelled')"
_LAST_CHARACTER = "\U0010ffff"


class Condition(NamedTuple):
    """One test of a run, in two forms that take the same parameters."""

    indexed: str  # finds the matching runs through an index
    test: str  # says whether one run matches, in a form that no index serves
    params: Sequence[object]
    matches: str = ""  # a quicker query than `numbers` for counting them
    is_in_order: bool = False  # whether its index has the matches in the order of their numbers

    @property
    def numbers(self) -> str:
        return f"SELECT number FROM runs WHERE {self.indexed}"


@dataclass(frozen=True)
class Search:
    """A run matches if it passes every filter that is given."""

    status: str | None = None
    # A workflow's references, or a name. `sync` names that function in any module, and `billing.sync`,
    # `billing:sync` and `billing.py:sync` name one.
    workflow: str | Collection[str] | None = None
    attributes: Mapping[str, str] | None = None
    parent: str | None = None
    version: str | None = None
    since: float | None = None  # It was started at or after this time,
    until: float | None = None  # and before this one.
    text: str | None = None  # the start of an id, a workflow's name, or an attribute as `name=value`

    def checked(self) -> Self:
        """Raises `InvalidInput` for a filter that no run could match."""
        if self.status is not None and self.status not in STATUSES:
            raise InvalidInput(f"a status is one of {', '.join(STATUSES)}: got {self.status!r}")
        checks.check_attributes(self.attributes or {})
        if None in (self.attributes or {}).values():
            raise InvalidInput("an attribute to search for must be a string, not None")
        name, equals, value = (self.text or "").partition("=")
        if equals:
            checks.check_attributes({name or "=": value})
        names = {"the text to search for": name or None, "parent": self.parent, "version": self.version}
        if isinstance(self.workflow, str):
            names["a workflow's name"] = self.workflow
        for what, word in names.items():
            if word is not None:
                checks.check_name(word, what)
        return self

    def conditions(self) -> list[Condition]:
        """Those of every filter but `text`."""
        found = [_attribute(*pair) for pair in (self.attributes or {}).items()]
        if self.status:
            found.append(_status(self.status))
        if self.parent:
            found.append(_equal("parent", self.parent)._replace(is_in_order=True))
        if self.workflow:
            found.append(_workflow(self.workflow))
        if self.version:
            found.append(_equal("version", self.version))
        if self.since is not None or self.until is not None:
            found.append(_started(self.since, self.until))
        return found

    def readings(self) -> list[Condition]:
        """What `text` may mean, with the start of an id first. A run has to meet only one of these."""
        if not self.text:
            return []
        name, equals, value = self.text.partition("=")
        return [_id_prefix(self.text), _attribute(name, value) if equals else _workflow(self.text)]


def _where(indexed: str, test: str, *params: object) -> Condition:
    return Condition(indexed, test, params)


def _equal(column: str, value: str, index_condition: str = "") -> Condition:
    return _where(f"{column} = ? {index_condition}", f"{column} || '' = ?", value)


def _status(status: str) -> Condition:
    if status == "completed":
        return _equal("status", status)
    return _equal("status", status, f"AND {IS_UNHAPPY if status in ENDED else IS_OPEN}")


def _attribute(name: str, value: str) -> Condition:
    ids = "SELECT run_id FROM attributes WHERE name = ? AND value = ?"
    test = "(SELECT a.value FROM attributes a WHERE a.run_id = runs.id AND a.name = ?) = ?"
    return Condition(f"id IN ({ids})", test, (name, value), ids)


def _id_prefix(prefix: str) -> Condition:
    return _where("id >= ? AND id < ?", "id || '' >= ? AND id || '' < ?", prefix, prefix + _LAST_CHARACTER)


def _started(since: float | None, until: float | None) -> Condition:
    bounds = {
        f"created_at {sign} ?": float(at) for sign, at in ((">=", since), ("<", until)) if at is not None
    }
    test = " AND ".join(bounds)
    return _where(test, test, *bounds.values())


def _workflow(workflow: str | Collection[str]) -> Condition:
    """The index begins with the function's name, which two modules may share."""
    if not isinstance(workflow, str):
        references, bare_name = list(workflow), ""
    elif ":" in workflow:
        module, _, name = workflow.rpartition(":")
        references, bare_name = [f"{PurePath(module).stem if module.endswith('.py') else module}:{name}"], ""
    elif "." in workflow:
        # Any dot may be the one after the module, or none, since a function in a class has dots too.
        dots = [at for at, character in enumerate(workflow) if character == "."]
        references, bare_name = [f"{workflow[:at]}:{workflow[at + 1 :]}" for at in dots], workflow
    else:
        return _equal("name", workflow)._replace(is_in_order=True)
    names = sorted({bare_name, *(reference.partition(":")[2] for reference in references)} - {""}) or [""]
    rest = f"IN ({marks_for(names)}) AND (name || '' = ? OR workflow IN ({marks_for(references)}))"
    return _where(f"name {rest}", f"name || '' {rest}", *names, bare_name, *references)
