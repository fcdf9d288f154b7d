"""Deleting old runs, from Python."""

from forerun.client.operations import Operation, call_store, function
from forerun.client.setup import mode_for
from forerun.storage.admin import pruning
from forerun.storage.admin.pruning import Pruned
from forerun.workflows.define.retry import Duration, seconds

__all__ = ["Pruned", "prune"]


@function
def prune(older_than: Duration, dry_run: bool = False) -> Operation[Pruned]:
    """Deletes the runs that ended longer ago than this, with their streams and what only they used."""
    return (yield from call_store(mode_for(), pruning.prune, seconds(older_than, "older_than"), dry_run))
