"""The client's refusals, and its set-up calls under the testing kit."""

import socket
from dataclasses import replace

import numpy as np
import pytest

import forerun as fr
from forerun.actors.cluster import joining
from forerun.actors.cluster.address import Address
from forerun.client.pickling import workflows
from forerun.client.setup import ClientConfig
from forerun.client.workflow import ReceivedWorkflow


@fr.workflow
async def echo(value: int) -> int:
    return value


def test_a_program_s_own_set_up_leaves_the_testing_kit_in_place(local):
    assert fr.init("postgresql://nowhere/app") is local
    fr.shutdown()
    assert [echo.run(value) for value in range(101)] == [*range(101)]
    assert len(fr.list_runs(limit=None)) == 101


def test_numpy_s_strings_and_numbers_serve_as_ids_and_options(local):
    text = np.str_("a")
    run = echo.options(id=text, attributes={text: text}, timeout=np.float64(9), queue=fr.Queue(text)).start(1)
    assert (run.result(), fr.get_run(text).attributes()) == (1, {"a": "a"})


@pytest.mark.parametrize("flag", [1, np.True_])
def test_a_flag_that_only_equals_true_makes_a_readable_run(tmp_path, flag):
    fr.init(f"sqlite:///{tmp_path}/runs.db", dedicated=flag, start_engine=False)
    try:
        assert echo.get(id=echo.start(1).id).status() == "running"
    finally:
        fr.shutdown()


def test_a_workflow_from_another_process_is_scheduled_in_its_own_store(local, tmp_path):
    config = ClientConfig(Address(f"sqlite:///{tmp_path}/runs.db"), may_start=False)
    received = ReceivedWorkflow(replace(workflows.pack(echo.fn), config=config))
    try:
        assert received.cron("0 0 * * *").start(1).describe().workflow == "echo"
        assert fr.list_schedules() == []
    finally:
        fr.shutdown()


@pytest.mark.parametrize(
    "call",
    [
        lambda: fr.list_runs(workflow=5),
        lambda: fr.list_runs(attributes={"a": None}),
        lambda: fr.list_runs(before=[1]),
        lambda: fr.init(runtime_env="pip"),
        lambda: fr.init(dedicated="no"),
        lambda: fr.init(start_engine="no"),
        lambda: fr.init(address=6379),
        lambda: fr.init(busy_share=60),
        lambda: fr.log_actor(5),
        lambda: echo.start_many(5),
        lambda: echo.options(dedicated="no"),
        lambda: echo.cron("* * * * *", tz=None),
    ],
)
def test_bad_input_is_refused(local, call):
    with pytest.raises(fr.InvalidInput):
        call()


@pytest.mark.parametrize(("port", "cause"), [(None, "refused"), ("ray", "integer"), (70000, "out of range")])
def test_a_wrong_ray_address_is_refused_with_its_cause(port, cause):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port or deaf.getsockname()[1]}"
        with pytest.raises(fr.EngineError, match=f"at {address} can't be joined.*{cause}"):
            joining.join(address)
