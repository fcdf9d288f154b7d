"""Imports the workflow that a command names."""

import importlib
import os
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from forerun.client.setup import AlreadySetUp
from forerun.client.workflow import Workflow
from forerun.errors import DefinitionError, InvalidInput
from forerun.workflows.define.definition import under_decorators


def load_workflow(target: str) -> Workflow[Any, Any]:
    """`target` is `FILE.py:NAME` or `MODULE:NAME`. Where there is one workflow, the name may be left out."""
    place, _, name = target.rpartition(":") if ":" in target else (target, "", "")
    if not (place.endswith(".py") or all(map(str.isidentifier, place.replace("-", "_").split(".")))):
        raise InvalidInput(f"a workflow is named as FILE.py:NAME or package.module:NAME: got {target!r}")
    with redirect_stdout(sys.stderr):
        module = _import_file(Path(place)) if place.endswith(".py") else _import(place, os.getcwd())
    members = {key: under_decorators(each) for key, each in vars(module).items()}
    workflows = {key: each for key, each in members.items() if isinstance(each, Workflow)}
    if not name and len(workflows) == 1:
        (name,) = workflows
    if name not in workflows:
        fault = f"{place} has no workflow {name!r}" if name else f"name a workflow, as {place}:NAME"
        raise InvalidInput(f"{fault}. It has {', '.join(workflows) or 'none'}")
    return workflows[name]


def _import_file(path: Path) -> ModuleType:
    """As run actors will: under its file's name, with its folder on the path."""
    if not path.is_file():
        raise InvalidInput(f"there is no file {path}")
    if "." not in path.stem and path.stem not in sys.stdlib_module_names:
        module = _import(path.stem, os.path.abspath(path.parent))
        if os.path.realpath(getattr(module, "__file__", None) or "") == os.path.realpath(path):
            return module
    raise DefinitionError(f"{path} can't be imported under the name {path.stem!r}. Rename the file")


def _import(name: str, folder: str) -> ModuleType:
    sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except DefinitionError:
        raise  # Its message names the file and line already.
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == "<module>"]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise DefinitionError(f"importing {name} failed{place}: {_reason(error, folder)}") from None


def _reason(error: BaseException, folder: str) -> str:
    if isinstance(error, AlreadySetUp):
        return (
            "it sets Forerun up, which this command has done. "
            'Move `fr.init` under `if __name__ == "__main__":`, and give its store as --store'
        )
    reason = f"{type(error).__name__}: {error}"
    if isinstance(error, ImportError) and Path(folder, "__init__.py").exists():
        reason += ". A file in a package is named as package.module:NAME, from the folder above the package"
    return reason
