"""The process that owns a private Ray. Run as a script, so it imports nothing from Forerun.

It leads a session of its own, which keeps the terminal's signals away from Ray and marks every process
that it must end once the program has gone.
"""

import json
import os
import runpy
import secrets
import select
import shutil
import signal
import site
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

_VITAL = ("raylet", "gcs_server")


def containment(scratch: Path) -> dict[str, str]:
    """Fills an empty folder, and returns the environment under which Ray stays on this machine."""
    # Without this file in its home, Ray's dashboard asks cloud metadata addresses where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        (scratch / ".ray").mkdir(mode=0o700)
        (scratch / ".ray" / "auth_token").symlink_to(_users_token())
    return {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps every listener on loopback.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # Some heads would still post that their reports are off.
        # The raylet often tries its object store a moment too early, and by default then sleeps a second.
        "RAY_raylet_client_connect_timeout_milliseconds": "10",
        "RAY_raylet_client_num_connect_attempts": "2000",
    }


def token_source() -> str:
    """Where the user finds the token that a private Ray's dashboard asks for."""
    if "RAY_AUTH_TOKEN" in os.environ:
        return "the variable RAY_AUTH_TOKEN"
    return os.environ.get("RAY_AUTH_TOKEN_PATH") or str(Path.home() / ".ray" / "auth_token")


def _users_token() -> Path:
    """Ray would make a missing token in the scratch home, where the program and its workers don't look."""
    token = Path.home() / ".ray" / "auth_token"
    if token.exists():
        return token
    try:
        token.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=token.parent, buffering=0) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32).encode())
            os.link(draft.name, token)  # Of two programs that start at once, one wins whole.
    except OSError as error:
        raise OSError(f"can't write {token} ({error.strerror}). Set RAY_AUTH_TOKEN to a secret.") from error
    return token


def _start_ray(scratch: Path, dashboard: bool | int, num_cpus: int | None) -> dict[str, str | None]:
    ray_node = runpy.run_path(str(Path(__file__).with_name("ray_node.py")))
    try:  # Ray would start all the same, and the address would lead to whoever has the port.
        port = ray_node["reserve_port"](0 if dashboard is True else dashboard) if dashboard else 0
    except OSError as error:
        return {"error": f"its dashboard can't have the port {dashboard}: {os.strerror(error.errno or 0)}"}
    users_home = str(Path.home())
    os.environ.update(containment(scratch))
    started: dict[str, str | None] = ray_node["start"](port, num_cpus, users_home)
    return started


def end_session(session: int) -> None:
    """Kills the session's other processes. Ray holds nothing durable, so it needs no orderly stop."""
    while members := [pid for pid in psutil.pids() if pid != os.getpid() and _is_live_member(pid, session)]:
        # The supervisor goes first, or it could see a run actor die and blame that actor's runs.
        for pid in sorted(members, key=_is_supervisor, reverse=True):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _is_supervisor(pid: int) -> bool:
    """Ray names an actor's process after its class."""
    try:
        return psutil.Process(pid).name().startswith("ray::Supervisor")
    except psutil.Error:
        return False


def _is_live_member(pid: int, session: int) -> bool:
    try:
        if os.getsid(pid) != session:
            return False
        os.kill(pid, 0)  # A step may have started a process that we have no right to end.
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


def _end_with(program: int, scratch: Path, vital: list[int]) -> None:
    # The pipe closes when the program dies, unless a fork of it still holds the other end.
    while os.getppid() == program and not select.select([sys.stdin], [], [], 0.5)[0]:
        if not all(_is_live_member(pid, os.getpid()) for pid in vital):
            break  # The rest would linger, and the program can only start anew once they have gone.
    shutil.rmtree(scratch, ignore_errors=True)
    end_session(os.getpid())
    os.killpg(0, signal.SIGKILL)


def main(program: int, scratch: str, dashboard: bool | int, num_cpus: int | None) -> None:
    # Ray's processes inherit standard output, so the reply gets a descriptor of its own.
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    threading.Thread(target=_end_with, args=(program, Path(scratch), [])).start()
    try:
        outcome = _start_ray(Path(scratch), dashboard, num_cpus)
        vital = [each.pid for each in psutil.Process().children() if each.name() in _VITAL]
    except Exception as error:
        outcome, vital = {"error": f"{type(error).__name__}: {error}"}, []
    with suppress(BrokenPipeError), reply:
        json.dump(outcome, reply)
    # A new interpreter in the same process stays the parent of Ray's, and is rid of 50 MB of imports.
    watching = {"program": program, "scratch": scratch, "vital": vital}
    os.execv(sys.executable, [sys.executable, "-P", __file__, "watch", json.dumps(watching)])


def watch(program: int, scratch: str, vital: list[int]) -> None:
    _end_with(program, Path(scratch), vital)


if __name__ == "__main__":
    (watch if sys.argv[1] == "watch" else main)(**json.loads(sys.argv[-1]))
