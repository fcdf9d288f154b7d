"""Starts a private Ray's one node, with only the processes that every program needs.

It runs in the host's process, which imports nothing of Forerun's but this file. `ray.init` has no settings
for most of this, so it uses the class beneath, and edits the commands that Ray launches.
"""

import importlib
import json
import os
import resource
import shlex
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
_FIRST_ACTORS = 3  # An engine's first run needs the log actor, the supervisor and one run actor.
_OPEN_FILES = 65536  # This is what `ray.init` asks for.
_DISCOVERY_FILE = "prom_metrics_service_discovery.json"


def reserve_port(wanted: int = 0) -> int:
    """A free port that the system gives to nobody else for a minute, though a server may ask for it.

    The reservation is a closed connection, which lingers on the side that closed first.
    """
    with (
        socket.create_server((LOOPBACK, wanted)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])


def start(dashboard_port: int, num_cpus: int | None, users_home: str) -> dict[str, str | None]:
    """Returns the node's address, folder of logs and dashboard URL. The port 0 means no dashboard."""
    # The dashboard starts on first use, so Ray must not wait for it.
    os.environ["RAY_DASHBOARD_STARTUP_TIMEOUT_S"] = "0"
    from ray._private import parameter, services, utils
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    ensure_token_if_auth_enabled()
    settings = vars(parameter)["RayParams"](  # Its annotations are wrong.
        num_cpus=num_cpus,
        include_log_monitor=False,  # It polls for lines to forward, and the program reads the files.
        dashboard_host=LOOPBACK,
        dashboard_port=dashboard_port,
        # The raylet takes no work until it knows its agents' ports, which they would report a second later.
        dashboard_agent_listen_port=reserve_port(),
        metrics_agent_port=reserve_port(),
        metrics_export_port=reserve_port(),
        runtime_env_agent_port=reserve_port(),
    )
    # Forerun depends on the dashboard's packages, and Ray's check would spend 0.3 s importing them.
    vars(utils)["get_dashboard_dependency_error"] = lambda: None
    vars(services)["start_ray_process"] = _Launcher(services.start_ray_process, settings, users_home)
    # Elsewhere than on Linux the reaper is a process, which would end Ray when the host replaces its program.
    node: Any = Node(
        settings,
        head=True,
        shutdown_at_exit=False,
        spawn_reaper=sys.platform == "linux",
        ray_init_cluster=True,
    )
    _publish_addresses(node, dashboard_port)
    return {
        "address": node.gcs_address,
        "logs": node.get_logs_dir_path(),
        "dashboard": f"http://{LOOPBACK}:{dashboard_port}" if dashboard_port else None,
    }


class _Launcher:
    """Takes the place of the function by which Ray starts each of its processes."""

    def __init__(self, launch: Any, settings: Any, users_home: str) -> None:
        self._launch = launch
        self._settings = settings
        self._users_home = users_home
        self._with_dashboard: list[list[str]] = []

    def __call__(self, command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == "monitor":  # With nothing to scale, it only writes the dashboard's cluster status.
            self._with_dashboard.append(command)
            nothing = self._launch(
                ["true"], process_type, **options
            )  # Ray wants a process to keep a record of.
            nothing.process.wait()
            return nothing
        if process_type == "dashboard":
            if not self._settings.dashboard_port:
                return None
            command = _on_first_use(self._settings.dashboard_port, command, self._with_dashboard)
            # It may start weeks later, when the system has cleared the temporary home that has this link.
            if (token := Path.home() / ".ray" / "auth_token").is_symlink():
                options["env_updates"] = {"RAY_AUTH_TOKEN_PATH": str(token.readlink())}
        elif process_type == "raylet":
            return self._launch_raylet(command, options)
        return self._launch(command, process_type, **options)

    def _launch_raylet(self, command: list[str], options: dict[str, Any]) -> Any:
        from ray._private.services import wait_for_node

        given = dict(word.split("=", 1) for word in command if "=" in word)
        # The raylet has no argument for this port, and waits for the file in which its agent reports it.
        core = importlib.import_module("ray._raylet")
        name, port = core.DASHBOARD_AGENT_LISTEN_PORT_NAME, self._settings.dashboard_agent_listen_port
        core.persist_port(given["--session_dir"], given["--node_id"], name, port)
        for_workers = {"HOME": self._users_home, "PYTHONHASHSEED": "0"}
        # The agent would wake the dashboard to report a dead worker. The dashboard reads the same files.
        for_agent = {"SCAN_EVENT_DIR_INTERVAL_SECONDS": str(10**9)}
        options["env_updates"] = (options.get("env_updates") or {}) | for_workers | for_agent
        raylet = self._launch([self._raylet_argument(word) for word in command], "raylet", **options)
        wait_for_node(given["--gcs-address"], given["--store_socket_name"])  # Ray looks only once a second.
        return raylet

    def _raylet_argument(self, word: str) -> str:
        name, _, value = word.partition("=")
        if name == "--num_prestart_python_workers":  # Ray starts one for each core, whether used or not.
            return f"{name}={_FIRST_ACTORS}"
        if name == "--maximum_startup_concurrency":
            return f"{name}={max(int(value), _FIRST_ACTORS)}"
        if name == "--runtime_env_agent_command":
            agent = _on_first_use(self._settings.runtime_env_agent_port, shlex.split(value), [])
            return f"{name}={shlex.join(agent)}"
        return word


def _on_first_use(port: int, command: list[str], companions: list[list[str]]) -> list[str]:
    script = next(index for index, word in enumerate(command) if word.endswith(".py"))
    stand_in = str(Path(__file__).with_name("on_first_use.py"))
    return [*command[:script], "-P", stand_in, LOOPBACK, str(port), json.dumps(companions), *command[script:]]


def _publish_addresses(node: Any, dashboard_port: int) -> None:
    """The dashboard would do this as it starts, for Ray's state API and for Prometheus."""
    # Even with no dashboard there must be an address, or Ray's agent logs an error every second.
    address = f"{LOOPBACK}:{dashboard_port}".encode()
    for key, value in ((b"dashboard", address), (b"webui:url", address if dashboard_port else b"")):
        node.get_gcs_client().internal_kv_put(key, value, True, b"dashboard")
    targets = Path(node.get_session_dir_path(), _DISCOVERY_FILE)
    exporter = f"{LOOPBACK}:{node.metrics_export_port}"
    targets.write_text(json.dumps([{"labels": {"job": "ray"}, "targets": [exporter]}]))
    with suppress(OSError):  # Ray's folder is shared, and the link in it may be another user's.
        link = Path(node.temp_dir, _DISCOVERY_FILE)
        link.unlink(missing_ok=True)
        link.symlink_to(targets)
