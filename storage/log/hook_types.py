"""Which typed hook a message that is sent by name is for.

A run's row is rewritten at each of its commits, so it keeps only the first few. The rest are filed with the
run's tokens, and end with them.
"""

from msgspec.structs import replace

from forerun.checks import NAME_BYTES
from forerun.storage.db.transaction import Transaction
from forerun.storage.model.events import HookOpened
from forerun.storage.model.rows import RunRow, TokenRow, TypedHook

IN_THE_ROW = 16


def typed(hook: HookOpened) -> TypedHook | None:
    if hook.screen or hook.schema:
        return TypedHook(hook.position, hook.token, hook.screen.digest if hook.screen else None)
    return None


def named(tx: Transaction, run: RunRow, name: str) -> TypedHook | None:
    """None if no open hook of that name has a type."""
    if run.hook_schemas:
        _convert_from_format_1(tx, run)
    if run.has_more_schemas and (filed := tx.tokens.get(_key(run, name))):
        return typed(filed.hook)
    return run.typed_hooks.get(name)


def remember(tx: Transaction, run: RunRow, hook: HookOpened) -> None:
    forget(tx, run, hook.name)
    if (entry := typed(hook)) is None:
        return
    if len(run.typed_hooks) < IN_THE_ROW:
        run.typed_hooks[hook.name] = entry
        return
    # Like a generated token, it doesn't outlive its log.
    tx.tokens.put(TokenRow(_key(run, hook.name), run.id, run.base, replace(hook, claim="generated")))
    run.tokens += 1
    run.has_more_schemas = True


def forget(tx: Transaction, run: RunRow, name: str) -> None:
    run.typed_hooks.pop(name, None)
    run.hook_schemas.pop(name, None)
    if run.has_more_schemas and tx.tokens.get(key := _key(run, name)):
        tx.tokens.delete(key)
        run.tokens -= 1


def _convert_from_format_1(tx: Transaction, run: RunRow) -> None:
    """Its rows have each name's schema, and not the hook that it came from."""
    for row in sorted(tx.tokens.where("run_id = ?", run.id), key=lambda row: row.hook.at):
        hook = row.hook
        if row.base == run.base and run.hook_schemas.get(hook.name) == hook.schema and (entry := typed(hook)):
            run.typed_hooks[hook.name] = entry
    run.hook_schemas = {}
    tx.runs.put(run)


def _key(run: RunRow, name: str) -> str:
    """No token is this long."""
    return f"{len(name)}/{name}/{run.id}:".ljust(NAME_BYTES + 1, "/")
