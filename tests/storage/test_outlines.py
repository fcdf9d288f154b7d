"""Large parts of values are copied, hashed and stored once."""

import random
from collections import Counter
from functools import partialmethod

import numpy as np
import pyarrow as pa
import pytest

import forerun as fr
from forerun.client.workflow import Workflow
from forerun.storage.codec import blobs, outlines, values
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.values import decode, encode
from forerun.storage.log import lifecycle
from forerun.views import export

SIZE = outlines.PART_BYTES + 1000
KINDS = {
    "bytes": lambda chance: chance.randbytes(SIZE),
    "text": lambda chance: "é\ud800" + chance.randbytes(SIZE).hex(),
    "long text": lambda chance: "é\ud800" + chance.randbytes(SIZE).hex() * 8,
    "array": lambda chance: np.frombuffer(chance.randbytes(SIZE), np.int32).reshape(2, -1).copy(),
    "table": lambda chance: pa.table({"n": np.frombuffer(chance.randbytes(SIZE), np.int64)}),
    "list": lambda chance: [chance.randbytes(500).hex() for _ in range(SIZE // 1000 + 1)],
}


@fr.step
async def same(value, number=0):
    return value


@fr.step
async def length(value, number):
    return len(value)


@fr.workflow
async def passes_on(value):
    for number in range(5):
        await length(value, number)
    return await same(await same(value))


@pytest.fixture
def hashed(monkeypatch):
    """How often each blob is hashed."""
    counts, real = Counter(), outlines.hashlib

    class Counting:
        def __init__(self):
            self.real = real.sha256()
            self.update = self.real.update

        def hexdigest(self):
            counts[key := self.real.hexdigest()] += 1
            return key

    monkeypatch.setattr(outlines, "hashlib", type("hashlib", (), {"sha256": Counting}))
    return counts


def stored_bytes(local):
    sql = "SELECT (SELECT sum(length(data)) FROM blob_parts) + (SELECT sum(length(data)) FROM log)"
    return local.access.open().query(sql)[0][0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_that_passes_through_is_hashed_and_stored_once(local, hashed, kind):
    value = KINDS[kind](random.Random(kind))
    assert encode(passes_on.run(value)) == encode(value)
    assert list(hashed.values()) == [1]
    assert stored_bytes(local) < len(encode(value)) + 5000


def test_an_outline_is_the_same_value_however_it_is_stored():
    chance = random.Random(0)
    parts = [make(chance) for make in KINDS.values()]
    parts += parts[2].encode(errors="surrogatepass"), bytearray(parts[0]), np.asfortranarray(parts[3])
    for _ in range(8):
        some = chance.choices(parts, k=3)
        value = [[some[0], {"a": (some[1], 2**70)}, [1] * 40 + [some[2]]], {"set": {parts[0], b""}}]
        flat, stored = encode(value), {}
        outline = outlines.with_arguments_apart(encode(value, outline=True))
        assert outlines.whole(outline) == flat and outlines.whole_size(outline) == len(flat)
        reference = blobs.shrink(outline, stored.__setitem__)
        assert set(blobs.blob_keys(reference)) == set(stored)
        assert blobs.fingerprint(reference) == blobs.fingerprint(outline)
        del outline
        assert encode(decode(blobs.expand(reference, stored.__getitem__))) == flat


def test_a_part_is_shown_as_json():
    assert to_json(encode({"a": b"x" * SIZE}, outline=True)) == {"a": "x" * SIZE}


def test_parts_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(values, "VALUE_BYTES", 9 << 20)
    with pytest.raises(fr.LimitExceeded):
        encode([b"x" * (5 << 20)] * 2, outline=True)


def test_an_array_that_changes_between_calls_is_not_taken_for_the_old_one(local):
    @fr.step
    def spoil(array):
        total, array[:] = int(array.sum()), 7
        return total

    @fr.workflow
    async def flow(array):
        totals = [await spoil(array), await spoil(array)]
        array[12345] = 1
        return [*totals, await spoil(array)]

    assert flow.run(np.zeros(SIZE, np.uint8)) == [0, 0, 1]


def test_parts_go_with_their_last_run_and_an_export_has_them(local_on_each_database, monkeypatch):
    @fr.workflow
    async def parent(values):
        return await passes_on(values)

    monkeypatch.setattr("forerun.storage.admin.erasure.SETTLE_SECONDS", 0)
    access, value = local_on_each_database.access, [random.Random(n).randbytes(SIZE) for n in range(2)]
    first, second = parent.start(value), parent.start(value[:1])
    assert (first.result(), second.result()) == (value, value[:1])
    exported = access.call(export.export, first.id)
    count = "SELECT count(*) FROM blob_parts WHERE blob_id NOT LIKE 'code-%'"
    first.delete()
    assert access.open().query(count) == [(1,)] and second.result() == value[:1]
    second.delete()
    assert access.open().query(count) == [(0,)]
    fr.testing.replay(parent, exported)


def test_a_log_of_an_earlier_format_keeps_whole_values(local, monkeypatch):
    """Its digests and references are of those, and a replay must make them again."""
    from forerun.workflows.vm.digests import digest_of_call

    monkeypatch.setattr(lifecycle, "FORMAT", 2)
    run = passes_on.start(value := bytes(SIZE))
    assert run.result() == value
    *_, last_step, ending = [each for each in run.history() if hasattr(each, "value")]
    assert last_step.digest == digest_of_call(encode([[value], {}]))
    assert ending.value == blobs.shrink(encode(value), lambda key, data: None)


@fr.workflow
async def goes_on(value):
    if value is not None:
        fr.continue_as_new(None)
    await fr.hook("never")


@pytest.mark.parametrize("kind", ["text", "array"])
@pytest.mark.parametrize("first_is_whole, is_pruned", [(True, False), (True, True), (False, False)])
def test_a_start_repeats_one_in_another_formats_form(local, monkeypatch, kind, first_is_whole, is_pruned):
    """Earlier releases, and the logs that they began, store all of a start's arguments as one blob."""

    def start(seed, is_whole):
        with monkeypatch.context() as patch:
            if is_whole:
                patch.setattr(Workflow, "request", partialmethod(Workflow.request, outline=False))
            return goes_on.options(id="once").start(KINDS[kind](random.Random(seed)))

    start(0, first_is_whole)
    local.skip()
    assert not is_pruned or fr.prune(0).continued_entries
    assert start(0, not first_is_whole).id == "once"
    with pytest.raises(fr.RunConflict, match="other arguments"):
        start(1, not first_is_whole)
