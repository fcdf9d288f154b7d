"""The commands that only read: `ls`, `show`, `history` and `inbox`."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, TypeVar

import click

from forerun import checks, inputs
from forerun.cli import bulk, layout
from forerun.cli.common import EXIT_BY_STATUS, Invocation, command
from forerun.cli.follow import POLL_SECONDS, Follower
from forerun.cli.hints import quote
from forerun.cli.terminal import line, note, relative, status
from forerun.errors import NotFound, StoreError
from forerun.storage.admin import queries
from forerun.storage.log.store import Store
from forerun.storage.model.rows import Status
from forerun.views import export, reports
from forerun.views.shapes import OpenSuspension, RunSummary, Wait

T = TypeVar("T")
_SPANS_SHOWN = 50
_LIST_POLL_SECONDS = 0.5
_limit_option = click.option(
    "--limit",
    "-n",
    type=click.IntRange(1, 1_000_000),
    default=50,
    metavar="N",
    help="Page size. Default: 50.",
)


@command
@click.argument("text", required=False)
@bulk.with_options(bulk.FILTERS)
@_limit_option
@click.option("--before", metavar="RUN", help="The page after this run.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing runs as they start and change status.")
@click.option("--count", is_flag=True, help="Print only how many of the runs have each status.")
def ls(
    cli: Invocation,
    pairs: Sequence[str],
    follow: bool,
    count: bool,
    limit: int,
    before: str | None,
    **filters: Any,
) -> None:
    """Lists runs, newest first, and says how many have each status.

    TEXT is the start of an id, a workflow's name, or NAME=VALUE.
    """
    filters["attributes"] = inputs.read_pairs(pairs)
    search, tally = partial(reports.search, before=before, **filters), partial(reports.counts, **filters)
    if count:
        if follow or before:
            raise click.UsageError("--count takes neither --follow nor --before.")
        counts = read_store(cli, tally, dict.fromkeys(reports.STATUSES, 0))
        cli.print(counts, _in_words(counts))
        return
    if follow:
        _follow_list(cli, partial(search, limit=limit))
    rows = read_store(cli, partial(search, limit=limit + 1), list[RunSummary]())
    cli.print(rows[:limit], lambda: layout.runs(rows[:limit]))
    if not cli.as_json:
        note(_in_words(read_store(cli, tally, {}) if rows else {}))
        if len(rows) > limit:
            note(f"There are more. For the next page add: --before {quote(rows[limit - 1]['id'])}")


def _in_words(counts: Mapping[Status, int]) -> str:
    if not (total := sum(counts.values())):
        return "No runs."
    parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return f"{total:,} run{'s' * (total != 1)}: {parts}."


def read_store(cli: Invocation, read: Callable[[Store], T], without_a_store: T) -> T:
    """A folder with no store has no runs."""
    with ExitStack() as stack:
        try:
            store = stack.enter_context(cli.reading())
        except NotFound as error:
            if cli.names_store:
                raise
            note(f"note: {line(error)}")
            return without_a_store
        return read(store)


def _follow_list(cli: Invocation, read: Callable[[Store], list[RunSummary]]) -> NoReturn:
    known: dict[str, str] = {}
    with cli.reading() as store:
        while True:
            rows = read(store)[::-1]
            changed = [row for row in rows if known.get(row["id"]) != row["status"]]
            if cli.as_json:
                for row in changed:
                    cli.print(row, "", one_line=True)
            else:
                cli.print(None, layout.runs(changed, header=not known))
            known = {row["id"]: row["status"] for row in rows}
            time.sleep(_LIST_POLL_SECONDS)


@command
@click.argument("run_id", metavar="RUN")
@click.option("--all", "whole", is_flag=True, help="The whole timeline, and large values in full.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends or stalls.")
def show(cli: Invocation, run_id: str, whole: bool, follow: bool) -> None:
    """Shows a run's timeline, its outcome and what it waits for."""

    def print_detail() -> None:
        try:
            run = reports.detail(store, run_id, None if whole else _SPANS_SHOWN, whole)
        except StoreError:
            _print_remains(cli, store, run_id, whole)
            raise
        cli.print(run, lambda: layout.detail(run, cli.hints, whole), one_line=follow)

    with cli.reading() as store:
        if follow:
            sys.exit(EXIT_BY_STATUS[_follow_run(cli, Follower(store, _checked(run_id)), print_detail)])
        print_detail()


def _print_remains(cli: Invocation, store: Store, run_id: str, whole: bool) -> None:
    run = reports.damaged(store, run_id)
    cli.print(run, lambda: layout.remains(run, None if whole else _SPANS_SHOWN))


def _follow_run(cli: Invocation, follower: Follower, print_detail: Callable[[], None]) -> str:
    follower.new_events()
    follower.new_waits()
    print_detail()
    while (before := follower.run.status) not in EXIT_BY_STATUS:
        time.sleep(POLL_SECONDS)
        events = follower.new_events()
        changed = follower.run.status != before
        if cli.as_json:
            if events or changed:
                print_detail()
            continue
        for event in events:
            click.echo(layout.event(export.readable(event)))
        for wait in follower.new_waits():
            click.echo(f"Waits for {layout.wait(follower.run.id, wait, cli.hints)}")
        if changed:
            click.echo(f"Status: {status(follower.run.status)}")
    return before


@command
@click.argument("run_id", metavar="RUN")
def history(cli: Invocation, run_id: str) -> None:
    """Prints a run's log. With --json, `fr.testing.replay` can check new code against it."""
    with cli.reading() as store:
        if cli.as_json:
            cli.print(export.export(store, _checked(run_id)), "")
            return
        for event in queries.history(store, _checked(run_id)):
            click.echo(layout.event(export.readable(event)))


@command
@_limit_option
@click.option("--after", type=click.IntRange(0, 2**62), default=0, metavar="CURSOR", help="The next page.")
def inbox(cli: Invocation, limit: int, after: int) -> None:
    """Lists open suspensions, oldest first. Each has the command that answers it."""

    def entry(row: OpenSuspension) -> str:
        asked: Wait = {
            "kind": "suspension",
            "text": "  An answer",
            "id": row["id"],
            "request": row["request"],
            "schema": row["schema"],
        }
        wait = layout.wait(row["run_id"], asked, cli.hints)
        return f"{line(row['run_id'])} ({line(row['workflow'])}) since {relative(row['since'])}\n{wait}"

    rows = read_store(cli, partial(reports.inbox, limit=limit + 1, after=after), list[OpenSuspension]())
    cli.print(rows[:limit], lambda: "\n\n".join(map(entry, rows[:limit])) or "No open suspensions.")
    if len(rows) > limit and not cli.as_json:
        note(f"There are more. For the next page add: --after {rows[limit - 1]['cursor']}")


def _checked(run_id: str) -> str:
    return checks.check_name(run_id, "a run's id")
