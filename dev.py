"""Sets up this checkout when needed, then runs its tests or a program in it. Needs only Python.

python3 dev.py test [PYTEST_ARGS...]
python3 dev.py test --no-ray           the quick tests, which start no Ray, database server or browser
python3 dev.py run PYTHON_ARGS...

`--python PROGRAM` before the command uses that Python, in an environment of its own.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".tools"


def call(environment: Path, *command: object) -> None:
    words = [str(word) for word in command]
    env = {**os.environ, "VIRTUAL_ENV": str(environment), "UV_PROJECT_ENVIRONMENT": str(environment)}
    # Standard input and output belong to the program that runs next.
    if subprocess.call(words, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        sys.exit(f"dev.py: set-up failed at `{' '.join(words)}`. Fix the error above and run it again.")


def set_up(environment: Path, base_python: "str | None") -> None:
    python, stamp = environment / "bin" / "python", environment / "set-up-for"
    wanted = os.fsencode(ROOT) + b"\n" + (ROOT / "pyproject.toml").read_bytes()
    if python.exists() and stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"dev.py: installing into {environment.relative_to(ROOT)}", file=sys.stderr)
    if not shutil.which("uv"):
        call(environment, sys.executable, "-m", "venv", TOOLS / "uv")
        call(environment, TOOLS / "uv" / "bin" / "python", "-m", "pip", "install", "--quiet", "uv")
        (TOOLS / "bin").mkdir(exist_ok=True)
        os.replace(TOOLS / "uv" / "bin" / "uv", TOOLS / "bin" / "uv")
        shutil.rmtree(TOOLS / "uv")
    # uv keeps an existing environment's Python, and finds a newer one if this one is too old.
    if base_python is None and sys.version_info >= (3, 11) and not python.exists():
        base_python = sys.executable
    call(
        environment, "uv", "sync", "--quiet", "--inexact", *(["--python", base_python] if base_python else [])
    )
    # uv compiles only what it copies. Where Python may not write bytecode, each actor would compile ours.
    call(environment, python, "-m", "compileall", "-q", "forerun", "actors", "storage", "workflows")
    stamp.write_bytes(wanted)


def main(arguments: "list[str]") -> None:
    environment, base_python = ROOT / ".venv", None
    if len(arguments) > 1 and arguments[0] == "--python":
        _, program, *arguments = arguments
        base_python = os.path.abspath(shutil.which(program) or sys.exit(f"dev.py: there is no {program}"))
        environment = TOOLS / f"venv-{hashlib.sha256(os.fsencode(base_python)).hexdigest()[:8]}"
    if not arguments or arguments[0] not in ("test", "run") or arguments == ["run"]:
        sys.exit(__doc__)
    command, *rest = arguments
    python = environment / "bin" / "python"
    folders = [str(python.parent), os.environ.get("PATH", os.defpath), str(TOOLS / "bin")]
    os.environ["PATH"] = os.pathsep.join(folders)
    set_up(environment, base_python)
    if command == "test":
        os.chdir(ROOT)
        rest = ["-m", "pytest", *rest]
    # No parent process stays behind, so a signal to this one reaches the program.
    os.execv(python, [str(python), *rest])


if __name__ == "__main__":
    main(sys.argv[1:])
