"""Finds a workflow's runs. The store's index has only function names, which two modules may share."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import PurePath

from forerun.storage.admin import browse
from forerun.storage.log.store import Store
from forerun.storage.model.rows import RunRow, full_name

_PAGE = 500


def find_runs(
    store: Store,
    status: str | None = None,
    workflow: str | Collection[str] | None = None,
    attributes: Mapping[str, str] | None = None,
    limit: int = 100,
    before: str | None = None,
    *,
    parent: str | None = None,
    text: str | None = None,
) -> list[RunRow]:
    """As `browse.find_runs`, where `workflow` is a workflow's references, or a name.

    `sync` names that function in any module. `billing.sync`, `billing:sync` and `billing.py:sync` name one.
    """
    find = partial(browse.find_runs, store, status, attributes=attributes, parent=parent)
    if workflow:
        return _newest(store, partial(find, text=text), workflow, limit, before)
    rows = find(limit=limit, before=before, text=text)
    if text and ("." in text or ":" in text):
        return _merged(store, [rows, _newest(store, find, text, limit, before)], limit)
    return rows


def _newest(
    store: Store,
    find: Callable[..., list[RunRow]],
    workflow: str | Collection[str],
    limit: int,
    before: str | None,
) -> list[RunRow]:
    def pages(name: str, before: str | None) -> Iterator[RunRow]:
        size = min(limit, _PAGE)
        while page := find(workflow=name, limit=size, before=before):
            yield from page
            if len(page) < size:
                return
            before, size = page[-1].id, _PAGE

    def is_wanted(run: RunRow) -> bool:
        if isinstance(workflow, str):
            return workflow in (run.name, run.workflow, full_name(run.workflow))
        return run.workflow in workflow

    if isinstance(workflow, str):
        module, colon, name = workflow.rpartition(":")
        if module.endswith(".py"):
            workflow = f"{PurePath(module).stem}:{name}"
        # Any dot may be the one after the module, since a function in a class has dots too.
        names = {name} if colon else {name.split(".", skipped)[-1] for skipped in range(name.count(".") + 1)}
    else:
        names = {reference.partition(":")[2] for reference in workflow}
    found = [list(islice(filter(is_wanted, pages(name, before)), limit)) for name in sorted(names) if name]
    return _merged(store, found, limit)


def _merged(store: Store, lists: list[list[RunRow]], limit: int) -> list[RunRow]:
    runs = list({run.id: run for each in lists for run in each}.values())
    if sum(map(bool, lists)) > 1:
        runs = browse.newest_first(store, runs)
    return runs[:limit]
