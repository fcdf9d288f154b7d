"""Applies one action to every run that `ls`'s filters match."""

import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import click

from forerun import checks, inputs
from forerun.cli.common import Exit, Invocation
from forerun.cli.terminal import line, note
from forerun.client.setup import Client
from forerun.errors import ForerunError, InvalidInput, StoreUnavailable
from forerun.storage.admin import queries
from forerun.storage.log.store import Store
from forerun.views import reports

F = TypeVar("F", bound=Callable[..., Any])
Refusals = dict[str, ForerunError]  # The keys are run ids.
UNFINISHED = tuple(status for status in reports.STATUSES if status not in reports.ENDED)
_RUNS_A_PAGE = 5000
_PROGRESS_SECONDS = 1.0

FILTERS = (
    click.option("--status", type=click.Choice(reports.STATUSES)),
    click.option("--workflow", metavar="NAME", help="MODULE.NAME, or NAME in any module."),
    click.option("--attribute", "pairs", metavar="NAME=VALUE", multiple=True),
    click.option("--parent", metavar="RUN", help="Only this run's children."),
    click.option("--version", metavar="VERSION", help="Only runs on this code version."),
    click.option(
        "--since", type=inputs.read_time, metavar="TIME", help="Started since then: 2h, or 2027-01-31T09:00."
    ),
    click.option("--until", type=inputs.read_time, metavar="TIME", help="Started before then."),
)
_BULK_OPTIONS = (
    *FILTERS,
    click.option("--match", "text", metavar="TEXT", help="As the TEXT of `ls`."),
    click.option("--before", metavar="RUN", help="Only runs that are older than this one."),
    click.option("--limit", "-n", type=click.IntRange(1), metavar="N", help="Only the oldest N."),
    click.option("--dry-run", is_flag=True, help="List what would change, and change nothing."),
)


def with_options(options: Sequence[Callable[[Any], Any]] = _BULK_OPTIONS) -> Callable[[F], F]:
    def decorate(fn: F) -> F:
        for option in reversed(options):
            fn = option(fn)
        return fn

    return decorate


@dataclass(frozen=True)
class Action:
    """What a bulk command does to each run, and the words that it reports it in."""

    verb: str  # This completes a sentence such as "Would cancel 3 runs".
    did: str
    statuses: Collection[str]  # Runs in any other are skipped.
    apply: Callable[[Sequence[str]], Refusals]  # In a dry run it only checks.
    runs_a_call: int = 1


def one_by_one(act: Callable[[str], object]) -> Callable[[Sequence[str]], Refusals]:
    def apply(ids: Sequence[str]) -> Refusals:
        refusals: Refusals = {}
        for id in ids:
            try:
                act(id)
            except StoreUnavailable:
                raise
            except ForerunError as error:
                refusals[id] = error
        return refusals

    return apply


class Selection:
    """One run, or those that filters match."""

    def __init__(
        self, run_id: str | None, pairs: Sequence[str], limit: int | None, dry_run: bool, **filters: Any
    ) -> None:
        self.run_id, self.dry_run, self._limit = run_id, dry_run, limit
        self.filters = {name: word for name, word in filters.items() if word is not None}
        if "" in self.filters.values():  # An unset shell variable must not select every run.
            raise InvalidInput("a filter is empty")
        if pairs:
            self.filters["attributes"] = inputs.read_pairs(pairs)
        if (run_id is None) == (not self.filters) or (limit and run_id is not None):
            usage = "Give RUN, or in its place filters such as --status and --workflow."
            raise click.UsageError(usage, click.get_current_context())

    @property
    def is_plain(self) -> bool:
        """Whether it is one run, to be changed now."""
        return self.run_id is not None and not self.dry_run

    def find(self, client: Client, statuses: Collection[str]) -> tuple[list[str], int]:
        """The ids to act on, parents before their children, and how many other runs match."""
        if self.run_id is not None:
            found = [(self.run_id, client.access.call(_status_of, self.run_id))]
        else:
            found, filters = [], dict(self.filters)
            while page := client.access.call(reports.search, limit=_RUNS_A_PAGE, **filters):
                found += [(run["id"], run["status"]) for run in page]
                filters["before"] = page[-1]["id"]
        ids = [id for id, status in reversed(found) if status in statuses]
        return ids[: self._limit], len(found) - len(ids)


@dataclass
class ProgressNotes:
    """A line on standard error now and then, so that a quick command prints none."""

    _next_at: float = field(default_factory=lambda: time.monotonic() + _PROGRESS_SECONDS)

    def report(self, text: str) -> None:
        if time.monotonic() >= self._next_at:
            self._next_at = time.monotonic() + _PROGRESS_SECONDS
            note(text)


def apply(cli: Invocation, client: Client, selection: Selection, action: Action) -> bool:
    """Prints what happened, also if it is cut short. Returns whether no run refused."""
    ids, skipped = selection.find(client, action.statuses)
    done, refused, progress = list[str](), list[dict[str, str]](), ProgressNotes()
    try:
        for start in range(0, len(ids), action.runs_a_call):
            some = ids[start : start + action.runs_a_call]
            refusals = action.apply(some)
            done += [id for id in some if id not in refusals]
            for id, error in refusals.items():
                refused.append({"id": id, "error": str(error)})
                note(f"refused: {line(id)}: {line(error)}")
            progress.report(f"{start + len(some):,} of {len(ids):,}")
    finally:
        cli.print(
            {"runs": done, "refused": refused, "skipped": skipped, "dry_run": selection.dry_run},
            "\n".join(map(line, done)),
        )
        did = f"Would {action.verb}" if selection.dry_run else action.did
        others = f" {len(refused):,} refused." * bool(refused)
        others += f" Skipped {skipped:,} with nothing to {action.verb}." * bool(skipped)
        note(f"{did} {len(done):,} of {len(ids):,} runs.{others}")
    return not refused


def change(cli: Invocation, client: Client, selection: Selection, action: Action) -> None:
    """For an action that an engine has to follow up."""
    is_whole = apply(cli, client, selection, action)
    if not selection.dry_run:
        cli.warn_if_no_engine(client)
    sys.exit(Exit.OK if is_whole else Exit.REFUSED)


def _status_of(store: Store, run_id: str) -> str:
    return queries.get_run(store, checks.check_name(run_id, "a run's id")).status
