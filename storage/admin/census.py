"""Counts a store's runs."""

from forerun.storage.log.store import Store

_OPEN = "queued", "running", "waiting", "suspended", "stalled"


def runs_by_status(store: Store) -> dict[str, int]:
    """Counts the runs of each status from indexes alone. Completed runs have no index, so they are the
    rest.
    """
    counts = dict.fromkeys((*_OPEN, "failed", "cancelled"), 0) | dict(
        store.query(
            "SELECT status, count(*) FROM runs WHERE ended_at IS NULL GROUP BY status UNION ALL"
            " SELECT status, count(*) FROM runs WHERE status IN ('failed', 'cancelled') GROUP BY status"
            " UNION ALL SELECT 'all', count(*) FROM runs"
        )
    )
    counts["completed"] = counts.pop("all") - sum(counts.values())
    return counts
