"""A long chat costs what it says, and its revisions are erased, pruned, forked and encrypted with it."""

import random
from contextlib import closing

import pytest
from support import chat_flows as flows

import forerun as fr
from forerun.storage.admin import erasure, queries, rekeying, repair
from forerun.storage.codec import blobs, revisions
from forerun.storage.codec.values import decode, encode
from forerun.storage.db.keys import chosen_keys
from forerun.storage.log.store import get_value, open_store
from forerun.views import export, reports
from forerun.workflows.holder import holder

ALL = "step state continue"


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(erasure, "SETTLE_SECONDS", 0)


def talk(local, run, turns, size=2000):
    for turn in turns:
        run.send("say", flows.text_of(turn, size))
        local.skip()
    revisions.cache.clear()
    return run


def end(run):
    run.send("say", "")
    return run.result()


def stored(local, run=None):
    """All that the tables of values hold."""
    store, of_run = local.access.open(), f"WHERE run_id = '{run.id}'" if run else ""
    tables = [f"log {of_run}", f"revisions {of_run}", *(() if run else ["blob_parts"])]
    return b"".join(data for table in tables for (data,) in store.query(f"SELECT data FROM {table}"))


def has_turn(data, turn):
    return flows.text_of(turn, 2000)[500:600].encode() in data


@pytest.mark.parametrize("ways", ["step", "continue", "state", ALL])
@pytest.mark.parametrize("shape", flows.SHAPES)
def test_each_turn_is_stored_about_twice(local, shape, ways):
    """Once as a message, and once in the history."""
    run = talk(local, flows.chat.start(shape, ways), range(25))
    assert len(stored(local)) < 3.2 * 25 * 2000
    assert "state" not in ways or run.state()["history"] == flows.expected(shape, 25, 2000)
    assert end(run) == flows.expected(shape, 25, 2000)


@pytest.mark.parametrize("ways", ["step", ALL])
def test_a_chat_that_moves_at_every_turn_costs_no_more(local, monkeypatch, ways):
    monkeypatch.setattr(holder, "_CACHED_BYTES", 0)
    run = flows.chat.start("strings", ways)
    for turn in range(20):
        talk(local, run, [turn])
    assert len(stored(local)) < 3.2 * 20 * 2000
    assert end(run) == flows.expected("strings", 20, 2000)


@pytest.mark.parametrize("shape", ["strings", "string", "window"])
def test_a_history_that_is_a_large_value_is_shared_and_exported(local, shape):
    run = talk(local, flows.chat.start(shape, "step"), range(24), size=50_000)
    assert len(stored(local)) < 3.2 * 24 * 50_000
    exported = local.access.call(export.export, run.id)
    assert end(run) == flows.expected(shape, 24, 50_000)
    run.delete()
    revisions.cache.clear()
    assert not has_turn(stored(local), 0)
    fr.testing.replay(flows.chat, exported)


def test_a_long_history_that_is_returned_stays_out_of_the_row_and_goes_with_its_run(local):
    @fr.workflow
    async def waits(id):
        return await fr.Run(id).result.aio()

    run = talk(local, flows.chat.start("strings", ALL), range(12))
    waiter = waits.start(run.id)
    assert end(run) == waiter.result() == flows.expected("strings", 12, 2000)
    assert local.access.open().query("SELECT length(state) < 2000 FROM runs WHERE id = ?", (run.id,)) == [
        (1,)
    ]
    run.delete()
    assert waiter.result() == flows.expected("strings", 12, 2000)
    waiter.delete()
    assert not has_turn(stored(local), 0)


def test_an_earlier_run_of_an_id_takes_its_returned_history_along(local_on_each_database):
    @fr.workflow
    async def flow():
        history = None
        async for text in fr.hook("say"):
            if not text:
                break
            history = await flows.extended("strings", history, text)
        return history

    local, user = local_on_each_database, flow.options(id="user")
    for text in [*(flows.text_of(turn, 2000) for turn in range(12)), "", "again"]:
        user.send("say", text)
        local.skip()
    assert fr.Run("user~1").result() == flows.expected("strings", 12, 2000)
    fr.Run("user~1").delete()
    assert not has_turn(stored(local), 0)


def test_two_chats_of_one_run_and_one_with_a_picture_are_each_shared(local):
    @fr.workflow
    async def flow(picture):
        histories = [[picture], []]
        for turn in range(40):
            text = flows.text_of(turn, 2000)
            histories[turn % 2] = await flows.extended("strings", histories[turn % 2], text)
        return [len(each) for each in histories]

    assert flow.run(bytes(1 << 20)) == [21, 20]
    assert len(stored(local)) < (1 << 20) + 1.5 * 40 * 2000


@pytest.mark.parametrize("shape, turns, most", [("window", 150, 6 * 20 * 2000), ("unrelated", 10, 0)])
def test_earlier_states_do_not_pile_up(local, monkeypatch, shape, turns, most):
    monkeypatch.setitem(flows.SHAPES, "unrelated", lambda history, text: text)
    run = talk(local, flows.chat.start(shape, "state"), range(turns))
    assert local.access.open().query("SELECT coalesce(sum(length(data)), 0) FROM revisions")[0][0] <= most
    assert run.state()["history"] == flows.expected(shape, turns, 2000)


def test_a_state_outlasts_the_logs_and_the_other_values_of_its_run(local):
    @fr.workflow
    async def flow(chats, unrelated=None):
        if not chats:
            for turns in (2, 3, 4):
                fr.set_state(await flows.extended("strings", flows.expected("strings", turns, 2000), ""))
        if chats == 12:
            await fr.hook("never")
        fr.continue_as_new(chats + 1, flows.text_of(100 + chats, 50_000))

    run = flow.start(0)
    local.skip()
    assert fr.prune(0).continued_entries
    revisions.cache.clear()
    assert run.state() == [*flows.expected("strings", 4, 2000), ""]


def test_results_that_resemble_nothing_stay_in_the_log(local):
    @fr.workflow
    async def flow():
        return [len(await flows.extended("string", "", flows.text_of(turn, 2000))) for turn in range(20)]

    flow.run()
    assert local.access.open().query("SELECT count(*) FROM revisions") == [(0,)]


def test_people_see_the_values_and_a_history_needs_no_store():
    with fr.testing.local() as local:
        run = talk(local, flows.chat.start("strings", "step"), range(5))
        spans = local.access.call(reports.detail, run.id)["timeline"]
        assert [each["value"] for each in spans if each["kind"] == "step"][-1] == flows.expected(
            "strings", 5, 2000
        )
        continued = talk(local, flows.chat.start("strings", ALL), range(5))
        arguments = local.access.call(reports.detail, continued.id)["arguments"]
        assert arguments["args"][2] == flows.expected("strings", 5, 2000)
        history = run.history()
    revisions.cache.clear()
    fr.testing.replay(flows.chat, history)


def test_a_fork_has_its_own_copy_of_nothing_later(local_on_each_database):
    local = local_on_each_database
    run = talk(local, flows.chat.start("strings", "step"), range(10))
    end(run)
    fork = run.fork(from_step=run.steps()[5].id)
    fork.kill()
    assert not has_turn(stored(local, fork), 7)
    fork = run.fork(from_step=run.steps()[5].id, force=True)
    run.delete()
    assert stored(local, run) == b""
    history = end(talk(local, fork, range(20, 24)))
    assert history[:6] == flows.expected("strings", 6, 2000) and history[-1] == flows.text_of(23, 2000)


def test_a_run_whose_row_is_damaged_can_be_forked(local):
    run = talk(local, flows.chat.start("strings", "step"), range(5))
    local.access.open().transact(lambda tx: tx.db.execute("UPDATE runs SET state = ?", (b"damaged",)))
    assert end(talk(local, run.fork(), range(5, 8))) == flows.expected("strings", 8, 2000)


def test_pruning_drops_arguments_that_later_logs_no_longer_have(local):
    @fr.workflow
    async def flow(turn, text=""):
        await (fr.hook("never") if turn == 5 else fr.sleep(1))
        fr.continue_as_new(turn + 1, flows.text_of(turn, 2000) if turn < 3 else "")

    flow.start(0)
    local.skip(10)
    assert has_turn(stored(local), 2)
    fr.prune(0)
    assert not any(has_turn(stored(local), turn) for turn in range(3))


def test_pruning_drops_what_only_old_logs_used(local_on_each_database):
    local = local_on_each_database
    run = talk(local, flows.chat.start("window", ALL), range(2))
    assert has_turn(stored(local), 0)
    talk(local, run, range(270, 330), size=200)
    fr.prune(0)
    assert not has_turn(stored(local), 0) and len(stored(local)) < 30_000
    assert end(talk(local, run, [330], size=200)) == [flows.text_of(each, 200) for each in range(311, 331)]


@pytest.mark.parametrize("harm", ["UPDATE revisions SET data = ? WHERE number = 0", "lost"])
def test_damage_is_never_read_as_a_value(local_on_each_database, harm):
    local = local_on_each_database
    run, store = talk(local, flows.chat.start("strings", ALL), range(5)), local.access.open()
    (row,) = store.query("SELECT data FROM revisions WHERE number = 0")[0]
    middle, saved = len(row) // 2, row
    if harm == "lost":
        store.transact(lambda tx: tx.db.execute("DELETE FROM revisions WHERE number = 0"))
    else:
        store.transact(lambda tx: tx.db.execute(harm, (row[:middle] + b"!" + row[middle + 1 :],)))
    with pytest.raises(fr.StoreError, match="has lost" if harm == "lost" else "corrupt"):
        run.history()
    store.transact(lambda tx: tx.db.execute("DELETE FROM revisions WHERE number = 0"))
    columns = "run_id", "series", "number", "data"
    store.transact(lambda tx: tx.db.insert("revisions", columns, [(run.id, 0, 0, saved)]))
    assert end(run) == flows.expected("strings", 5, 2000)


def test_revisions_are_encrypted(store_url, monkeypatch):
    monkeypatch.setattr("forerun.testing.engine.Sqlite", lambda path: open_store(store_url).db)
    with fr.testing.local() as local:
        run = talk(local, flows.chat.start("strings", ALL), range(5))
    revisions.cache.clear()
    rekeying.encrypt(store_url, keys := chosen_keys("k" * 32))
    with closing(open_store(store_url, keys=keys)) as store:
        assert not has_turn(b"".join(row for (row,) in store.db.raw.query("SELECT data FROM revisions")), 3)
        base = queries.get_run(store, run.id).base
        started = queries.events_between(store, run.id, base, base + 1)[0]
        args, _ = decode(get_value(store, run.id, blobs.revision_in(started.args)))
        assert args[2] == flows.expected("strings", 5, 2000)


def picture(turn, size=600_000):
    return random.Random(turn).randbytes(size)


def blob_bytes(local):
    revisions.cache.clear()
    sql = "SELECT coalesce(sum(length(data)), 0) FROM blob_parts WHERE blob_id NOT LIKE ?"
    return local.access.open().query(sql, ("code-%",))[0][0]


STATES = {
    "whole": lambda turn: picture(turn, 300_000),
    "with a part": lambda turn: {"turn": turn, "picture": picture(turn)},
    "sliding": lambda turn: [picture(each, 100_000) for each in range(turn * 2, turn * 2 + 6)],
}


@fr.workflow
async def gallery(kind):
    async for turn in fr.hook("show"):
        fr.set_state(STATES[kind](turn) if turn is not None else "small")


@pytest.mark.parametrize("kind", STATES)
def test_a_large_state_goes_when_it_is_replaced(local_on_each_database, kind):
    local, run = local_on_each_database, gallery.start(kind)
    for turn in range(12):
        run.send("show", turn)
        local.skip()
        assert blob_bytes(local) < 700_000 and run.state() == STATES[kind](turn)
    run.send("show", None)
    local.skip()
    assert (blob_bytes(local), run.state()) == (0, "small")
    assert local.access.open().query("SELECT count(*) FROM blob_uses") == [(0,)]


def test_a_state_shares_the_large_values_that_its_run_has(local):
    @fr.workflow
    async def flow(given):
        made = await flows.extended("string", "", flows.text_of(0, 300_000))
        for state in (made, {"given": given}, "small"):
            fr.set_state(state)
            await fr.hook("next")

    run = flow.start(picture(0))
    for _ in range(3):
        local.skip()
        assert 900_000 < blob_bytes(local) < 901_000
        run.send("next", None)


def test_a_large_state_that_the_log_copies_from_stays_until_that_is_pruned(local_on_each_database):
    @fr.workflow
    async def flow(turn):
        if not turn:
            fr.set_state(text := flows.text_of(0, 300_000))
            await fr.hook("next")
            text = await flows.extended("string", text, "more")
            await flows.extended("string", "", "last")
            fr.set_state("small")
            if await fr.hook("next"):
                return text
        await fr.hook("next")
        return fr.continue_as_new(turn + 1)

    def go(run, *values):
        for value in values:
            local.skip()
            run.send("next", value)
        local.skip()

    local, run = local_on_each_database, flow.start(0)
    go(run, None)
    fork = run.fork(from_step=run.steps()[1].id, force=True)
    go(run, None, None, None)
    fr.prune(0)
    assert 300_000 < blob_bytes(local) < 301_000
    go(fork, True)
    assert fork.result() == flows.text_of(0, 300_000) + "more\n"
    fork.delete()
    assert blob_bytes(local) == 0


def test_a_returned_history_is_stored_once_more_and_outlasts_damage_to_its_row(local):
    run = talk(local, flows.chat.start("strings", "step"), range(10))
    before, in_run, history = len(stored(local)), len(stored(local, run)), end(run)
    assert len(stored(local)) < before + len(encode(history)) + 500
    assert len(stored(local, run)) < in_run + 500
    fr.testing.replay(flows.chat, local.access.call(export.export, run.id))
    local.access.open().transact(lambda tx: tx.db.execute("UPDATE runs SET state = ?", (b"damaged",)))
    revisions.cache.clear()
    assert run.result() == history == flows.expected("strings", 10, 2000)


@pytest.mark.parametrize("meanwhile", ["a new run", "a prune"])
def test_a_fork_is_refused_if_its_values_go_while_it_is_planned(local, monkeypatch, meanwhile):
    @fr.workflow
    async def flow(log=0):
        if not log:
            await flows.chat.fn("strings", "step")
        if log == 2 or meanwhile == "a new run":
            await fr.hook("say")
        fr.continue_as_new(log + 1)

    run, planned = talk(local, flow.options(id="chat").start(), range(5)), []
    with monkeypatch.context() as patch:
        patch.setattr(repair, "fork", lambda *args: planned.append(args))
        run.fork(from_step=run.steps()[3].id, force=True)
    run.send("say", "")
    local.skip()
    if meanwhile == "a prune":
        fr.prune(0)
    else:
        run.kill()
        flow.options(id="chat").send("say", "hello")
    with pytest.raises(fr.RepairRefused):
        repair.fork(*planned[0])
