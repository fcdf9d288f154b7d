"""A set iterates alike in every process, whatever addresses its members have there."""

import ast
import asyncio
import operator
import os
import subprocess
import sys

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from paths import SUPPORT
from set_flows import Ticket

import forerun as fr
from forerun.storage.codec.values import decode, encode
from forerun.storage.log import lifecycle
from forerun.workflows.code.set_sites import STABLE, wrap_set_sites
from forerun.workflows.vm.sets import StableFrozenSet, StableSet, stable


@pytest.mark.subprocess_without_ray
def test_stored_derived_and_built_sets_replay_in_other_processes(tmp_path):
    command = [sys.executable, "-c", "import set_flows; set_flows.main()", tmp_path]
    for _ in range(3):
        subprocess.run(command, cwd=SUPPORT, env=os.environ | {"PYTHONHASHSEED": "0"}, check=True)


@fr.step
async def echo(value):
    return value


@fr.step
async def type_in_a_step(value):
    return type(value).__name__


@fr.workflow
async def types_of(value):
    return type(await echo(value)).__name__, await type_in_a_step(value), value


def test_only_a_workflow_s_own_code_sees_a_subclass_and_only_where_it_must(local):
    plain = {"a", 1, 2.5, ("b", 2)}
    assert types_of.run(plain) == ("set", "set", plain)
    in_workflow, in_step, returned = types_of.run({Ticket(1)})
    assert (in_workflow, in_step, type(returned)) == ("StableSet", "set", set)


def test_a_log_of_format_1_keeps_python_s_order(local, monkeypatch):
    monkeypatch.setattr(lifecycle, "FORMAT", 1)
    assert types_of.run({Ticket(1)})[0] == "set"


SCALARS = st.none() | st.integers() | st.text(max_size=2)
SETS = st.sets(
    st.recursive(SCALARS, lambda inner: st.tuples(inner, inner) | st.frozensets(inner), max_leaves=4)
)


@seed(1)
@settings(max_examples=60, deadline=None, database=None)
@given(SETS, SETS, st.sampled_from([operator.or_, operator.and_, operator.sub, operator.xor]))
def test_a_stable_set_is_the_set_that_it_stands_for(one, other, operation):
    for plain, subclass in ((set, StableSet), (frozenset, StableFrozenSet)):
        result, expected = operation(subclass(one), other), operation(plain(one), other)
        assert (type(result), result) == (subclass, expected)
        assert list(result) == sorted(expected, key=encode)
        assert encode(result) == encode(expected)
        assert type(decode(encode(result))) is plain
        assert eval(repr(result)) == expected


def test_wrapping_keeps_the_meaning_of_code_and_leaves_plain_functions_alone():
    source = f"""
def plain(items):
    return [each for each in set(items)]

async def body(items):
    first, *rest = sorted({{*items, 9}}, key=lambda each: -each)
    for each in (found := set()), frozenset(rest):
        found.update(each)
    return first, found, max(*items), [*zip(*[items, items])], {" + ".join(["1"] * 600)}
"""
    wrapped, untouched = {STABLE: stable}, {}
    exec(compile(wrap_set_sites(ast.parse(source)), "<wrapped>", "exec"), wrapped)
    exec(source, untouched)
    assert asyncio.run(wrapped["body"]([1, 2])) == asyncio.run(untouched["body"]([1, 2]))
    assert STABLE in wrapped["body"].__code__.co_names
    assert STABLE not in wrapped["plain"].__code__.co_names
