"""Several Ray nodes on this machine, on loopback only.

A process can join one Ray, so tests run this file as a program. It takes a call of `Nodes` on each line of
its input, and prints each result.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
from containment import contained
from harness import kill

# Ray's defaults take about 15 s to give up on a node. A slow answer still has 10 s.
QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}

ANOTHER_MACHINE = """
import socket, sqlite3

def refuse(*args, **kwargs):
    raise AssertionError("this node must not open a SQLite file")

socket.gethostname = lambda: "elsewhere"
sqlite3.connect = refuse
"""


class Nodes:
    def __init__(self, folder):
        self._folder = folder
        self._cluster = None
        self._nodes = {}

    def start(self, cpus=1, dashboard=False, **options):
        """Starts a head, and returns the environment under which a program joins it."""
        from ray.cluster_utils import Cluster

        self._cluster = Cluster()
        head = self._cluster.add_node(
            num_cpus=cpus,
            include_dashboard=dashboard,
            dashboard_port=None,  # another Ray may have the usual ports
            dashboard_agent_listen_port=0,
            **{"_system_config": QUICK_TO_NOTICE, **options},
        )
        self._nodes = {head.node_id: head}
        shared = {name: value for name, value in os.environ.items() if name.startswith(("RAY_", "HOME"))}
        return {**shared, "RAY_ADDRESS": self._cluster.address}

    def dashboard(self):
        return f"http://{self._cluster.webui_url}"

    def ids(self):
        """The head's is first."""
        return list(self._nodes)

    def add(self, resources=None, another_machine=False, cpus=1):
        """Returns the new node's id."""
        environment = {}
        if another_machine:
            (self._folder / "sitecustomize.py").write_text(ANOTHER_MACHINE)
            environment["PYTHONPATH"] = f"{self._folder}{os.pathsep}{Path(__file__).parent}"
        with patch.dict(os.environ, environment):
            node = self._cluster.add_node(num_cpus=cpus, resources=resources)
        self._nodes[node.node_id] = node
        # Workers end when their raylet's process id is gone. So it is reaped, as it is under `ray start`.
        threading.Thread(target=node.all_processes["raylet"][0].process.wait, daemon=True).start()
        return node.node_id

    def drain(self, id):
        """As when a spot instance is about to be taken back."""
        command = [Path(sys.executable).with_name("ray"), "drain-node", "--address", self._cluster.address]
        reason = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "a test"]
        subprocess.run([*command, "--node-id", id, *reason], check=True, stdout=sys.stderr)

    def kill(self, *ids):
        """SIGKILL for every process of these nodes."""
        doomed, nodes = [], [self._nodes.pop(id) for id in ids]
        for node in nodes:
            for infos in node.all_processes.values():
                for info in infos:
                    with suppress(psutil.NoSuchProcess):
                        root = psutil.Process(info.process.pid)
                        root.suspend()  # so that it starts no more
                        doomed += [root, *root.children(recursive=True)]
        kill(*(each.pid for each in doomed))
        for node in nodes:
            self._cluster.remove_node(node, allow_graceful=False)

    def destroy(self):
        if self._cluster:
            self.kill(*reversed(self._nodes))
            self._cluster.shutdown()
            self._cluster = None


@contextmanager
def local_nodes():
    with (
        contained(),
        tempfile.TemporaryDirectory(prefix="fr-", ignore_cleanup_errors=True) as folder,
        patch.dict(os.environ, RAY_TMPDIR=folder),
    ):
        os.environ.pop("RAY_ADDRESS", None)
        nodes = Nodes(Path(folder))
        try:
            yield nodes
        finally:
            nodes.destroy()


if __name__ == "__main__":
    results = os.fdopen(os.dup(1), "w")  # Ray's processes inherit standard output
    os.dup2(2, 1)
    with local_nodes() as nodes:
        for line in sys.stdin:
            method, args, kwargs = json.loads(line)
            print(json.dumps(getattr(nodes, method)(*args, **kwargs)), file=results, flush=True)
