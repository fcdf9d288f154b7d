"""Takes an import out of the workflow whose code happens to be the first to ask for it.

A replay may find the module loaded, so its top level is no workflow code.
"""

import importlib
from contextlib import ExitStack
from typing import Any

from forerun.workflows.code.top_level import outside_any_loop
from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.patching import wrap

_ASIDE = "_forerun_aside"


def apply(undo: ExitStack) -> None:
    """Python holds this lock around each first import.

    Wrapping the import itself would put our frames in its tracebacks, and get the blame for its warnings.
    """
    lock = vars(importlib)["_bootstrap"]._ModuleLockManager
    wrap(undo, lock, "__enter__", _enter)
    wrap(undo, lock, "__exit__", _exit)


def _enter(original: Any, lock: object) -> None:
    original(lock)
    if current_vm():
        aside = vars(lock)[_ASIDE] = ExitStack()
        aside.enter_context(outside_any_loop())


def _exit(original: Any, lock: object, *exception: object) -> None:
    try:
        if aside := vars(lock).get(_ASIDE):
            aside.close()
    finally:
        original(lock, *exception)
