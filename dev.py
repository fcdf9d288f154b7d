"""Sets up this checkout when needed, then runs its tests or a program in it. Needs only Python.

python3 dev.py test [PYTEST_ARGS...]
python3 dev.py run PYTHON_ARGS...
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
TOOLS = ROOT / ".tools"
PYTHON = ENVIRONMENT / "bin" / "python"
STAMP = ENVIRONMENT / "set-up-for"


def call(*command: object) -> None:
    words = [str(word) for word in command]
    env = {**os.environ, "VIRTUAL_ENV": str(ENVIRONMENT), "UV_PROJECT_ENVIRONMENT": str(ENVIRONMENT)}
    # Standard input and output belong to the program that runs next.
    if subprocess.call(words, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        sys.exit(f"dev.py: set-up failed at `{' '.join(words)}`. Fix the error above and run it again.")


def set_up() -> None:
    wanted = os.fsencode(ROOT) + b"\n" + (ROOT / "pyproject.toml").read_bytes()
    if PYTHON.exists() and STAMP.exists() and STAMP.read_bytes() == wanted:
        return
    print("dev.py: installing into .venv", file=sys.stderr)
    if not shutil.which("uv"):
        call(sys.executable, "-m", "venv", TOOLS / "uv")
        call(TOOLS / "uv" / "bin" / "python", "-m", "pip", "install", "--quiet", "uv")
        (TOOLS / "bin").mkdir(exist_ok=True)
        os.replace(TOOLS / "uv" / "bin" / "uv", TOOLS / "bin" / "uv")
        shutil.rmtree(TOOLS / "uv")
    # uv keeps an existing environment's Python, and finds a newer one if this one is too old.
    use_this_python = sys.version_info >= (3, 11) and not PYTHON.exists()
    call("uv", "sync", "--quiet", "--inexact", *(["--python", sys.executable] if use_this_python else []))
    # uv compiles only what it copies. Where Python may not write bytecode, each actor would compile ours.
    call(PYTHON, "-m", "compileall", "-q", "forerun", "actors", "storage", "workflows")
    STAMP.write_bytes(wanted)


def main(arguments: "list[str]") -> None:
    if not arguments or arguments[0] not in ("test", "run") or arguments == ["run"]:
        sys.exit(__doc__)
    command, *rest = arguments
    folders = [str(PYTHON.parent), os.environ.get("PATH", os.defpath), str(TOOLS / "bin")]
    os.environ["PATH"] = os.pathsep.join(folders)
    set_up()
    if command == "test":
        os.chdir(ROOT)
        rest = ["-m", "pytest", *rest]
    # No parent process stays behind, so a signal to this one reaches the program.
    os.execv(PYTHON, [str(PYTHON), *rest])


if __name__ == "__main__":
    main(sys.argv[1:])
