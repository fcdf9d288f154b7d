"""Checks that a busy engine grows a cluster to its maximum, and that an idle one lets it shrink to its head.

Ray's own autoscaler decides, and its fake provider starts the nodes on this machine, on loopback only. They
share this machine's cores, so the engine is told to count any load as busy. It fails if the cluster sticks.
"""

import argparse
import asyncio
import json
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

import ray
from clusters import Nodes, local_nodes
from harness import mark, run_actors
from ray.autoscaler._private.fake_multi_node import node_provider as fake

import forerun as fr
from forerun.actors.cluster.nodes import alive

IDLE_SECONDS = 30  # A new node must last until its run actor has started.


@fr.step
async def is_there(path: str) -> bool:
    await asyncio.sleep(1)
    return os.path.exists(path)


@fr.workflow
async def busy(path: str) -> None:
    """It can move to a new node between its steps."""
    while not await is_there(path):
        pass


def start_head(nodes: Nodes, folder: Path, most: int, version: int) -> str:
    """Ray's `AutoscalingCluster` would do this too, but it first stops every Ray on the machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    resources = {"CPU": 1, "object_store_memory": 100 << 20}
    config = {
        "cluster_name": "forerun",
        "max_workers": most - 1,
        "idle_timeout_minutes": IDLE_SECONDS / 60,
        "upscaling_speed": 1.0,
        "provider": {
            # Under its own type, this provider needs a file of defaults that Ray's wheel lacks.
            "type": "external",
            "module": f"{fake.__name__}.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": fake.FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            fake.FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most - 1},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    for stage in (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    ):
        config[f"{stage}_commands"] = []
    (path := folder / "cluster.json").write_text(json.dumps(config))
    os.environ.update(
        RAY_FAKE_CLUSTER="1",
        RAY_CLOUD_INSTANCE_ID=fake.FAKE_HEAD_NODE_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=fake.FAKE_HEAD_NODE_ID,
        RAY_enable_autoscaler_v2=str(int(version == 2)),
        AUTOSCALER_UPDATE_INTERVAL_S="1",
    )
    settings = {"enable_autoscaler_v2": version == 2}
    joining = nodes.start(gcs_server_port=port, autoscaling_config=str(path), _system_config=settings)
    return joining["RAY_ADDRESS"]


def watch(client: Any, goal: int, serving_goal: int, patience: float) -> None:
    """Prints each change, until the cluster has `goal` nodes, and `serving_goal` of them have run actors."""
    began = changed = time.monotonic()
    state = None
    while state != (goal, serving_goal):
        serving = {each["node"] for each in run_actors(client).values() if each["pid"]}
        if state != (state := (len(alive()), len(serving))):
            changed = time.monotonic()
            print(f"{changed - began:5.0f} s: {state[0]} nodes, {state[1]} with a run actor", flush=True)
        if time.monotonic() - changed > patience:
            context = ray.get_runtime_context()
            errors = Path(context.get_temp_dir(), context.get_session_name(), "logs/monitor.err").read_text()
            sys.exit(f"{errors}FAILED: nothing has changed for {patience:g} s, and the goal is {goal} nodes")
        time.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=11, help="the cluster's maximum, with its head")
    parser.add_argument("--autoscaler", type=int, choices=(1, 2), default=2, help="its version")
    parser.add_argument("--patience", type=float, default=120, help="seconds to wait for a change of size")
    options = parser.parse_args()
    most, patience = options.nodes, options.patience
    with tempfile.TemporaryDirectory() as name, local_nodes() as nodes:
        folder = Path(name)
        address = start_head(nodes, folder, most, options.autoscaler)
        ray.init(address, log_to_driver=False, logging_level="ERROR")
        try:
            store = f"sqlite:///{folder}/store.db"
            client = fr.init(store, address=address, idle_after=15, add_nodes_after=2, busy_share=0.001)
            runs = busy.start_many([(str(folder / "stop"),)] * 2 * most)
            watch(client, most, most, patience)
            mark(folder / "stop")
            for run in runs:
                run.result(timeout=patience)
            watch(client, 1, 0, patience)
            print("the cluster grew to its maximum, and shrank to its head")
        finally:
            fr.shutdown()
            ray.shutdown()


if __name__ == "__main__":
    main()
