"""The schemas that messages sent by a hook's name are checked against.

A run's row is rewritten at each of its commits, so it keeps only the first few. The rest are filed with the
run's tokens, and end with them.
"""

from msgspec.structs import replace

from forerun.storage.events import HookOpened
from forerun.storage.limits import NAME_BYTES
from forerun.storage.rows import RunRow, TokenRow
from forerun.storage.transaction import Transaction

IN_THE_ROW = 16


def schema_of(tx: Transaction, run: RunRow, name: str) -> bytes:
    """Empty if no open hook of that name has one."""
    if run.has_more_schemas and (filed := tx.tokens.get(_key(run, name))):
        return filed.hook.schema
    return run.hook_schemas.get(name, b"")


def remember(tx: Transaction, run: RunRow, hook: HookOpened) -> None:
    forget(tx, run, hook.name)
    if not hook.schema:
        return
    if len(run.hook_schemas) < IN_THE_ROW:
        run.hook_schemas[hook.name] = hook.schema
        return
    # Like a generated token, it doesn't outlive its log.
    tx.tokens.put(TokenRow(_key(run, hook.name), run.id, run.base, replace(hook, claim="generated")))
    run.tokens += 1
    run.has_more_schemas = True


def forget(tx: Transaction, run: RunRow, name: str) -> None:
    run.hook_schemas.pop(name, None)
    if run.has_more_schemas and tx.tokens.get(key := _key(run, name)):
        tx.tokens.delete(key)
        run.tokens -= 1


def _key(run: RunRow, name: str) -> str:
    """No token is this long."""
    return f"{len(name)}/{name}/{run.id}:".ljust(NAME_BYTES + 1, "/")
