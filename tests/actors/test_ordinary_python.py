"""Clocks, draws and anyio repeat in another process, and a top level can use asyncio there."""

import time

import nesting_flows
import ordinary_flows as flows
from harness import PATIENCE

import forerun as fr


def test_ordinary_code_goes_on_in_a_new_process(engine, tmp_path):
    began = time.time()
    run = flows.shop.start(str(tmp_path / "died"))
    made, stored = run.result(PATIENCE)
    assert (tmp_path / "died").exists()
    assert sorted(made, key=str) == sorted(stored, key=str)
    assert len({order.id for order, _, _ in made}) == 3
    assert all(began <= at <= time.time() for _, _, at in made)
    fr.testing.replay(flows.shop, run.history())


def test_a_module_s_top_level_can_run_loops_and_make_them_nest(engine):
    assert nesting_flows.nesting.start().result(PATIENCE) == ["own loop", "top level", "nested", "nested"]
