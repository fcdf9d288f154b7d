"""What a cluster relies on, checked without one."""

import json
import pickle
import re
import tomllib
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from packaging.requirements import Requirement
from paths import ROOT
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.autoscaler_pb2 import GangResourceRequest

import forerun as fr
from forerun.actors.cluster import nodes
from forerun.actors.cluster.nodes import Growth, Node
from forerun.client import setup as clients
from forerun.client.pickling import workflows
from forerun.client.workflow import ReceivedWorkflow

HEAD, SMALL, LARGE = (
    Node("head", "a", {"CPU": 0}),
    Node("small", "b", {"CPU": 2}),
    Node("large", "c", {"CPU": 6}),
)


@fr.workflow
async def echo(value: int) -> int:
    return value


def test_cluster_yaml_fits_ray_s_schema_and_is_safe():
    config = yaml.safe_load(text := (ROOT / "cluster.yaml").read_text())
    jsonschema.validate(
        config, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    )
    worker = config["available_node_types"]["worker"]
    assert worker["min_workers"] < worker["max_workers"] <= config["max_workers"]
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
    (pinned,) = re.findall(r"ray\[default\]==([\d.]+)", text)
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"][0]
    assert pinned in Requirement(needed).specifier


def test_run_actors_fill_nodes_in_proportion_to_their_cpus():
    taken = []
    for _ in range(8):
        taken.append(nodes.emptiest([HEAD, SMALL, LARGE], taken))
    assert sorted(taken) == ["large"] * 6 + ["small"] * 2
    assert nodes.emptiest([HEAD], []) == "head"


@pytest.fixture
def groups(monkeypatch):
    """The bundles of each placement group that exists."""
    groups = []
    monkeypatch.setattr(ray.util, "placement_group", lambda bundles, _: groups.append(bundles) or bundles)
    monkeypatch.setattr(ray.util, "remove_placement_group", groups.remove)
    return groups


def test_only_lasting_load_asks_for_nodes_and_the_request_is_withdrawn(groups):
    growth, clock, cluster = Growth(0.6, 10), iter(range(1000)), [HEAD, SMALL, LARGE]

    def asked_after(seconds, cores):
        for _ in range(seconds):
            growth.observe(next(clock), cores, cluster)
        return [len(bundles) for bundles in groups]

    assert asked_after(4, 8) == asked_after(7, 1) == []
    assert asked_after(10, 7) == asked_after(30, 7) == [3]
    cluster.append(Node("new", "d", {"CPU": 8}))
    assert asked_after(1, 7) == asked_after(10, 7) == []
    assert asked_after(10, 15) == [4]
    assert asked_after(10, 1) == []


def launched_for(groups, running, most):
    """How many nodes Ray's own scheduler adds to those that run, if the cluster may have `most`."""
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={"worker": NodeTypeConfig("worker", running, most, resources={"CPU": 8})},
        max_num_nodes=most,
        gang_resource_requests=[spread(str(number), bundles) for number, bundles in enumerate(groups)],
    )
    return sum(each.count for each in ResourceDemandScheduler().schedule(request).to_launch) - running


def spread(name, bundles):
    apart = [(ResourceRequestUtil.PlacementConstraintType.ANTI_AFFINITY, name, "")]
    return GangResourceRequest(requests=[ResourceRequestUtil.make(each, apart) for each in bundles])


@pytest.mark.parametrize("most", [2, 5, 11, 12, 18])
def test_ray_s_scheduler_grows_a_busy_cluster_to_its_maximum(groups, most):
    growth, size, sizes = Growth(0.6, 1), 1, []
    for now in range(16):
        growth.observe(now, 8 * size, [Node(str(number), "a", {"CPU": 8}) for number in range(size)])
        assert all(size < len(bundles) <= max(1.5 * size, 2) for bundles in groups)
        sizes.append(size := size + launched_for(groups, size, most))
    assert size == most, sizes


def test_a_request_follows_a_cluster_that_shrinks_or_drains(groups):
    growth, cluster = Growth(0.6, 1), [Node(str(number), "a", {"CPU": 1}) for number in range(8)]
    for now in range(2):
        growth.observe(now, 8, cluster)
    assert sorted(map(len, groups)) == [9, 10, 12]
    growth.observe(2, 8, [*cluster[:2], Node("spot", "b", {"CPU": 1}, draining=True)])
    assert sorted(map(len, groups)) == [3]


def test_a_workflow_comes_back_whole_in_its_own_process(local):
    again = pickle.loads(pickle.dumps(echo.options(id="kept")))
    assert again.fn is echo.fn
    run = again.start(3)
    assert (run.id, pickle.loads(pickle.dumps(run)).result()) == ("kept", 3)


def test_pickling_sets_nothing_up_and_a_fault_waits_for_the_start(monkeypatch, tmp_path):
    @fr.workflow
    async def hidden() -> None: ...

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(clients, "_default", None)
    monkeypatch.setattr(clients, "_others", {})
    received = ReceivedWorkflow(pickle.loads(pickle.dumps(workflows.pack(hidden.fn))))
    assert clients._default is None
    with pytest.raises(fr.DefinitionError, match="local to a function"):
        received.start()
    assert list(tmp_path.iterdir()) == []
