"""Where the peers are installed, and how. They stay out of the project's own environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil

FOLDER = Path(__file__).resolve().parent / ".peers"
PYTHON = FOLDER / "python/bin/python"
RESTATE_SERVER = FOLDER / "restate/node_modules/.bin/restate-server"
TEMPORAL_SERVER = FOLDER / "temporal/bin/temporal"

PACKAGES = {
    "restate": ["restate-sdk", "hypercorn", "aiohttp"],
    "dbos": ["dbos", "aiohttp"],
    "temporal": ["temporalio"],
}
SERVERS = {"restate": RESTATE_SERVER, "temporal": TEMPORAL_SERVER}
SERVER_INSTALLS = {
    # Without its scripts, the package doesn't report the install to an analytics service.
    "restate": ("npm install --ignore-scripts @restatedev/restate-server --prefix", FOLDER / "restate"),
    "temporal": (
        "micromamba create --yes --override-channels --channel conda-forge temporalio-cli --prefix",
        FOLDER / "temporal",
    ),
}


def is_installed(peer: str) -> bool:
    if not PYTHON.exists() or (peer in SERVERS and not SERVERS[peer].exists()):
        return False
    probe = "import sys, importlib.metadata as m; [m.version(name) for name in sys.argv[1:]]"
    return subprocess.run([PYTHON, "-c", probe, *PACKAGES[peer]], capture_output=True).returncode == 0


def only_loopback() -> bool:
    """Whether nothing started here can reach another machine."""
    return all("loopback" in link.flags for link in psutil.net_if_stats().values() if link.isup)


def install(peer: str) -> None:
    """Installs from PyPI, npm and conda-forge. A peer whose installer is absent stays uninstalled."""
    if not PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", FOLDER / "python"], check=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "-q", "psutil", "uvloop", *PACKAGES[peer]], check=True)
    if peer in SERVERS and not SERVERS[peer].exists():
        command, prefix = SERVER_INSTALLS[peer]
        installer, *arguments = command.split()
        if shutil.which(installer):
            subprocess.run([installer, *arguments, prefix], check=True)
        else:
            print(f"The server of {peer} needs {installer}, which isn't on the PATH.", file=sys.stderr)
