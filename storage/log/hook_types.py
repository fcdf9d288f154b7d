"""Finds the typed hook that a message is for, when it is sent by a hook's name and not by its token."""

from forerun.storage.db.transaction import Transaction
from forerun.storage.log.overflow import Overflow, is_full
from forerun.storage.model.events import HookOpened
from forerun.storage.model.rows import HookTypeRow, RunRow, TypedHook

# Hooks close, so a run's row can have room again while the table still has some of its hooks.
OVERFLOW = Overflow(HookTypeRow, lambda run: run.hook_types_overflowed)


def named(tx: Transaction, run: RunRow, name: str) -> TypedHook | None:
    """The open hook of that name, or None if there is none with a type."""
    if run.hook_schemas:
        _convert_from_format_1(tx, run)
    row = OVERFLOW.get(tx, run, HookTypeRow.key(run.id, name))
    return row.hook if row else run.typed_hooks.get(name)


def remember(tx: Transaction, run: RunRow, hook: HookOpened) -> None:
    """Makes this the hook that gets the messages for its name."""
    forget(tx, run, hook.name)
    if typed := TypedHook.of(hook):
        _add(tx, run, hook.name, typed)


def close(tx: Transaction, run: RunRow, name: str) -> None:
    """Has messages by this name refused, until a hook of that name opens or the log ends."""
    forget(tx, run, name)
    _add(tx, run, name, TypedHook("", "", None, closed=True))


def _add(tx: Transaction, run: RunRow, name: str, hook: TypedHook) -> None:
    if is_full(run.typed_hooks):
        OVERFLOW.put(tx, HookTypeRow(HookTypeRow.key(run.id, name), run.id, hook))
        run.hook_types_overflowed = True
    else:
        run.typed_hooks[name] = hook


def forget(tx: Transaction, run: RunRow, name: str) -> None:
    """Stops checking the messages for this name, whose hook has closed."""
    run.typed_hooks.pop(name, None)
    run.hook_schemas.pop(name, None)
    if run.hook_types_overflowed:
        OVERFLOW.delete(tx, run, HookTypeRow.key(run.id, name))


def forget_all(tx: Transaction, run: RunRow) -> None:
    """Drops every hook's type, when a run ends or continues as new."""
    if run.hook_types_overflowed:
        OVERFLOW.delete_all(tx, run)
    run.typed_hooks, run.hook_schemas, run.hook_types_overflowed = {}, {}, False


def _convert_from_format_1(tx: Transaction, run: RunRow) -> None:
    """Format 1 stored each name's schema in the run's row, and not the hook that the schema came from."""
    for row in sorted(tx.tokens.where("run_id = ?", run.id), key=lambda row: row.hook.at):
        hook = row.hook
        if (
            row.base == run.base
            and run.hook_schemas.get(hook.name) == hook.schema
            and (entry := TypedHook.of(hook))
        ):
            run.typed_hooks[hook.name] = entry
    run.hook_schemas = {}
    tx.runs.put(run)
