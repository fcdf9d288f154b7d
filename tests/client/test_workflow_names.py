"""Two modules' workflows of one name are two workflows. A script and its module are one."""

import importlib
import runpy
import sys
from types import ModuleType

import pytest

import forerun as fr
from forerun.storage.admin import browse
from forerun.storage.log import schedules
from forerun.storage.model.requests import Options, Start
from forerun.views import reports

SOURCE = """
import forerun as fr

@fr.workflow
async def sync(fail: bool = False):
    assert not fail

if __name__ == "__main__":
    pass
"""


@pytest.fixture
def load(local, tmp_path, monkeypatch):
    """Gives the `sync` of a module, or of a file that is run as a script."""
    (tmp_path / "mall").mkdir()
    (tmp_path / "mall/__init__.py").touch()
    for path in ("billing.py", "search.py", "mall/stock.py"):
        (tmp_path / path).write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    def load(name):
        if not name.endswith(".py"):
            return importlib.import_module(name).sync
        monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
        vars(main).update(runpy.run_path(str(tmp_path / name), run_name="__main__"))
        return main.sync

    yield load
    for name in ("billing", "search", "mall", "mall.stock"):
        sys.modules.pop(name, None)


def schedule_ids():
    return [each.id for each in fr.list_schedules()]


def test_each_has_its_own_schedule_and_gets_only_its_own_runs(load):
    billing, search = load("billing"), load("search")
    for each in (billing, search, billing):
        each.cron("@yearly").start()
    assert schedule_ids() == ["billing.sync", "search.sync"]
    with pytest.raises(fr.NotFound, match=r"one of billing\.sync, search\.sync"):
        fr.get_schedule("sync")
    run = billing.start()
    assert billing.get(run.id).id == run.id
    with pytest.raises(fr.RunConflict, match=r"billing\.sync, not search\.sync"):
        search.get(run.id)


@pytest.mark.parametrize(("module", "file"), [("billing", "billing.py"), ("mall.stock", "mall/stock.py")])
def test_a_script_and_its_module_are_one(load, module, file):
    both = load(module), load(file)
    for one, other in (both, both[::-1]):
        one.cron("@yearly").start()
        run = one.start()
        assert other.get(run.id).id == run.id
    assert schedule_ids() == [f"{module}.sync"] == [fr.get_schedule("sync").id]


def test_a_schedule_under_the_default_id_of_format_1_is_replaced_by_its_own_workflow(load, local):
    start = Start("", "billing:sync", "old", b"", Options())
    load("search").cron("@yearly").start()
    local.access.call(schedules.put, schedules.ScheduleRow("sync", "@yearly", "UTC", "skip", start))
    fr.get_schedule("sync").pause()
    load("search").cron("@yearly").start()
    assert schedule_ids() == ["search.sync", "sync"]
    assert load("billing").cron("@yearly").start().describe().paused
    assert schedule_ids() == ["billing.sync", "search.sync"]
    load("billing").cron("@daily", id="sync").start()
    load("billing").cron("@yearly").start()
    assert schedule_ids() == ["billing.sync", "search.sync", "sync"]


def test_lists_and_forks_keep_to_one_workflow(load, local):
    billing, search = load("billing"), load("search")
    for index in range(3):
        for name, each in (("b", billing), ("s", search)):
            with pytest.raises(fr.RunFailed):
                each.options(id=f"{name}{index}").run(True)

    def ids(workflow, **filters):
        return " ".join(run.id for run in fr.list_runs(workflow=workflow, **filters))

    for name in (billing, "billing.sync", "billing:sync", "src/billing.py:sync"):
        assert (ids(name), ids(name, limit=1, before="b2")) == ("b2 b1 b0", "b1")
    assert (ids("sync", limit=2), ids("other.sync"), ids("billing:")) == ("s2 b2", "", "")
    for filters in ({"workflow": "search.sync"}, {"text": "search.sync"}):
        assert [run["id"] for run in local.access.call(reports.search, **filters)] == ["s2", "s1", "s0"]
    assert len(billing.fork_failed()) == 3
    assert ids(search) == "s2 s1 s0"


def test_pages_over_several_names_give_each_run_of_one_commit_once(store):
    store.perform([Start(f"r{index}", "m:" + "ab"[index % 2], "v", b"\x90", Options()) for index in range(6)])
    found = []
    while page := browse.find_runs(store, None, ["m:a", "m:b"], None, 2, found[-1] if found else None):
        found += [run.id for run in page]
    assert found == [f"r{index}" for index in reversed(range(6))]
