"""What is kept, and how: `delete`, `prune` and `encrypt`."""

import sys
from collections.abc import Sequence
from typing import Any

import click
import msgspec

from forerun import checks, inputs
from forerun.cli import bulk
from forerun.cli.common import Exit, Invocation, command
from forerun.cli.terminal import line, note
from forerun.client import retention
from forerun.errors import InvalidInput, RunConflict
from forerun.storage.admin import erasure, rekeying
from forerun.storage.db.keys import VARIABLE, chosen_keys
from forerun.storage.log.store import Store, resolve_url, sqlite_path
from forerun.views import reports


@command
@click.argument("run_id", metavar="[RUN]", required=False)
@bulk.with_options()
def delete(cli: Invocation, run_id: str | None, **options: Any) -> None:
    """Erases ended runs and their descendants, for good."""
    selection = bulk.Selection(run_id, **options)

    def delete_some(ids: Sequence[str]) -> bulk.Refusals:
        outcomes = client.access.call(erasure.delete_each, ids, selection.dry_run)
        # One that isn't found has gone with its parent.
        return {id: each for id, each in zip(ids, outcomes, strict=True) if isinstance(each, RunConflict)}

    with cli.client() as client:
        if run_id is not None and selection.is_plain:
            count = client.access.call(erasure.delete, checks.check_name(run_id, "a run's id"))
            descendants = f", and its descendants: {count - 1:,}" if count > 1 else ""
            cli.print({"id": run_id, "deleted": count}, f"Deleted {line(run_id)}{descendants}.")
            return
        action = bulk.Action("delete", "Deleted", reports.STATUSES, delete_some, erasure.RUNS_A_COMMIT)
        try:
            is_whole = bulk.apply(cli, client, selection, action)
        finally:
            if not selection.dry_run:
                client.access.call(Store.scrub)
    sys.exit(Exit.OK if is_whole else Exit.REFUSED)


@command
@click.option("--older-than", required=True, metavar="DURATION", help="Such as 90m, 12h or 30d.")
@click.option("--dry-run", is_flag=True, help="Count, and delete nothing.")
def prune(cli: Invocation, older_than: str, dry_run: bool) -> None:
    """Deletes old runs. Their streams go too, and values and code that nothing else uses."""
    age = inputs.read_duration(older_than)
    with cli.client():
        counts = msgspec.to_builtins(retention.prune(age, dry_run))
    listed = ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items())
    cli.print({**counts, "dry_run": dry_run}, f"{'Would delete' if dry_run else 'Deleted'} {listed}")


@command
def encrypt(cli: Invocation) -> None:
    """Encrypts all of the store with the first key in FORERUN_KEY.

    To move to a new key, give the new one and then the old, with a comma between. If it is cut short, repeat
    it.
    """
    if (keys := chosen_keys()) is None:
        raise InvalidInput(f"set {VARIABLE} to a random string, such as `openssl rand -hex 32` prints")
    url, progress = resolve_url(cli.store), bulk.ProgressNotes()
    done = rekeying.encrypt(url, keys, lambda done: progress.report(f"{done.rewritten:,} rows so far"))
    cli.print(
        msgspec.to_builtins(done),
        f"The store is encrypted with the first key, and needs no other. Rows rewritten: {done.rewritten:,}",
    )
    if done.damaged:
        note(f"Rows that are damaged, and were left as they are: {done.damaged:,}")
    if done.rewritten and not sqlite_path(url):
        note("PostgreSQL keeps the old rows in its files until VACUUM FULL, and in its WAL and backups.")
