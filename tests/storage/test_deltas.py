"""Deltas give back what they describe, and are small when little has changed."""

import random

import pytest

from forerun.storage.codec import deltas


def rebuilt(delta, sources):
    return b"".join(deltas.apply(delta, {number: [memoryview(each)] for number, each in sources.items()}))


def new_bytes(delta):
    return sum(len(part) if isinstance(part, bytes) else 10 for part in delta)


def edited(chance, data, make):
    for _ in range(chance.randint(0, 4)):
        start = chance.choice((0, len(data), chance.randint(0, len(data))))
        data = data[:start] + make(chance.randint(0, 300)) + data[start + chance.choice((0, 1, 200)) :]
    return data


@pytest.mark.parametrize("alphabet", [b"a", b"ab", bytes(range(256))], ids=len)
def test_a_chain_of_random_edits_comes_back(alphabet):
    chance = random.Random(len(alphabet))

    def make(size):
        return bytes(chance.choices(alphabet, k=size))

    for size in (0, 31, 500, 100_000):
        contents = [make(size), make(size)]
        ropes = {number: [memoryview(each)] for number, each in enumerate(contents)}
        for number in range(2, 60):
            data = edited(chance, chance.choice(contents[-2:]), make)
            delta = deltas.describe(data, {n: contents[n] for n in (number - 1, number - 2)})
            contents.append(data)
            ropes[number] = deltas.apply(delta, ropes)
            assert b"".join(ropes[number]) == data and len(ropes[number]) <= 32
            assert len(alphabet) < 256 or new_bytes(delta) < 2 * 4 * 300


def test_repeated_headers_do_not_break_a_copy_up():
    chance = random.Random(0)
    items = [b"a header that is longer than an anchor, " * 3 + chance.randbytes(40) for _ in range(3000)]
    before, after = b"1" + b"".join(items[:-1]), b"2" + b"".join(items[7:])
    delta = deltas.describe(after, {0: before})
    assert rebuilt(delta, {0: before}) == after and new_bytes(delta) < 250


def test_only_shared_content_resembles():
    chance = random.Random(0)
    one, other = chance.randbytes(5000), chance.randbytes(5000)
    samples = len(one), deltas.sketch(one)
    assert deltas.resembles(other + one, *samples) and deltas.resembles(one[2000:] + other, *samples)
    assert not deltas.resembles(other, *samples) and not deltas.resembles(one[:900] + other, *samples)
