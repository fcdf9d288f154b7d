"""Which programs have started runs, and what their environments are.

A run names its environment by an id. The variables themselves are here only in a form that the live engine
alone can open, with a key that ends with it. So the store never holds a usable secret of a program's.
"""

from msgspec import field
from msgspec.structs import replace

from forerun.storage.admin.lease import LEASE_SECONDS, Owner
from forerun.storage.db.salvage import REPLACEMENTS
from forerun.storage.db.transaction import Transaction, read_row
from forerun.storage.log import lifecycle
from forerun.storage.log.store import Store
from forerun.storage.model import run_states
from forerun.storage.model.rows import Pool, Row

JOB = "+"  # In an id, it stands between the digests of a program's variables and of a job's runtime_env.
_RUNS_A_COMMIT = 1000


class EnvironmentRow(Row):
    """One environment: the programs that have it, and its variables, sealed for one engine."""

    TABLE = "environments"
    COLUMNS = ("engine",)

    engine: str = ""  # the one that can open `sealed`
    sealed: bytes = b""
    programs: list[tuple[Owner, float]] = field(default_factory=list)  # and when each was last heard from

    def live_programs(self, now: float) -> list[tuple[Owner, float]]:
        return [(each, at) for each, at in self.programs if now < at + LEASE_SECONDS and not each.is_dead()]


# A damaged row counts as missing, since each live program announces its environment again.
REPLACEMENTS[EnvironmentRow] = lambda db, id: None


def job_of(id: str) -> str:
    """The part of an environment's id that stands for a Ray job's `runtime_env`, or an empty string."""
    return id.partition(JOB)[2]


def announce(store: Store, id: str, program: Owner, engine: str, sealed: bytes, leaving: bool) -> None:
    """Says that the program has this environment. With an `engine`, it also hands the environment over."""

    def work(tx: Transaction) -> None:
        rows = tx.table(EnvironmentRow)
        row = rows.get(id) or EnvironmentRow(id)
        others = [each for each in row.live_programs(tx.now) if each[0] != program]
        row.programs = others if leaving else [*others, (program, tx.now)]
        if engine and row.engine != engine:
            row.engine, row.sealed = engine, sealed
            for run in tx.runs.where("ended_at IS NULL AND status = 'stalled'") if job_of(id) else ():
                if job_of(run.options.environment) == job_of(id):
                    tx.wake(run)
        rows.put(row)

    store.transact(work)


def sealed_for(store: Store, engine: str, id: str) -> bytes | None:
    """The environment's sealed variables, if this engine can open them."""
    for (state,) in store.query("SELECT state FROM environments WHERE id = ? AND engine = ?", (id, engine)):
        if row := read_row(EnvironmentRow, id, state):
            return row.sealed
    return None


def ids_of_jobs(store: Store, engine: str) -> list[str]:
    """The environments that the engine can open and that have a job's runtime_env."""
    ids = store.query("SELECT id FROM environments WHERE engine = ?", (engine,))
    return sorted(id for (id,) in ids if job_of(id))


def is_coming(store: Store, id: str) -> bool:
    """Whether a live program has this environment, and so will hand it over in a moment."""
    rows = store.query("SELECT state FROM environments WHERE id = ?", (id,))
    row = read_row(EnvironmentRow, id, rows[0][0]) if rows else None
    return row is not None and bool(row.live_programs(store.clock()))


def reassign(store: Store, pool: str, successor: str, unless_held_for: str | None) -> None:
    """Gives the runs that wait for this pool another environment.

    With the name of an engine, it does nothing if their own has meanwhile come within that engine's reach.
    """

    def work(tx: Transaction) -> bool:
        row = tx.table(EnvironmentRow).get(Pool.named(pool).environment) if unless_held_for else None
        if row and (row.engine == unless_held_for or row.live_programs(tx.now)):
            return False
        waiting = "ended_at IS NULL AND status = 'running' AND holder = ? LIMIT ?"
        runs = tx.runs.where(waiting, run_states.backlog_of(pool), _RUNS_A_COMMIT)
        for run in runs:
            run.options = replace(run.options, environment=successor)
            lifecycle.fence(tx, run)
        return len(runs) == _RUNS_A_COMMIT

    while store.transact(work):
        pass


def forget_earlier(store: Store, engine: str) -> None:
    """Deletes what earlier engines were given, unless a live program still has that environment."""

    def work(tx: Transaction) -> None:
        rows = tx.table(EnvironmentRow)
        for row in rows.where("engine <> ?", engine):
            if not row.live_programs(tx.now):
                rows.delete(row.id)

    store.transact(work)
