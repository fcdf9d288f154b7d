"""A workflow in another process, such as a Ray task, which may be unable to import its source.

Its pickle holds what a start needs: the store, the code snapshot and the signature. It holds no function.
Packing changes nothing and refuses nothing, because Ray Serve pickles a deployment while it is being defined.
"""

import inspect
import io
import os
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import MISSING, dataclass
from functools import lru_cache
from typing import Any

from forerun.client.pickling.by_value import users_code_by_value
from forerun.client.setup import ClientConfig, config_of
from forerun.errors import DefinitionError, ForerunError
from forerun.storage.admin.lease import this_machine
from forerun.storage.codec import classes
from forerun.workflows.code import snapshot
from forerun.workflows.code.snapshot import Snapshot
from forerun.workflows.define.annotations import Parameters, resolve_annotation
from forerun.workflows.define.definition import defined, references_of

_packing: ContextVar[bool] = ContextVar("forerun_packing", default=False)


@dataclass(frozen=True)
class PackedWorkflow:
    """All that another process needs to start a workflow's runs."""

    sender: tuple[str, int, int]  # These identify the machine, the process and the function.
    name: str
    reference: str
    references: tuple[str, ...]
    config: ClientConfig | None
    script: str  # This is the name that the sender's `__main__` has in the snapshot.
    code: Snapshot | None = None
    signatures: tuple[bytes, ...] = ()  # The first that loads is used.
    fault: str = ""  # This says why it can't be started elsewhere, if it can't.

    def original(self) -> Callable[..., Any] | None:
        """The workflow's own function, if this is the process that packed it."""
        fn = defined.get(self.reference)
        return fn if fn and self.sender == _sender(fn) else None

    def parameters(self) -> Parameters:
        if self.fault:
            raise DefinitionError(self.fault)
        return _parameters(self.signatures, self.script)


def pack(fn: Callable[..., Any]) -> PackedWorkflow:
    name = fn.__qualname__
    names = name, snapshot.reference(fn), references_of(fn)
    label = _sender(fn), *names, config_of(), classes.module_name("__main__")
    if _packing.get():
        return PackedWorkflow(*label, fault=f"{name} can't be started by a class in a workflow's signature")
    token = _packing.set(True)
    try:
        return PackedWorkflow(*label, snapshot.capture(fn), _signatures(fn))
    except ForerunError as error:
        return PackedWorkflow(*label, fault=str(error))
    finally:
        _packing.reset(token)


def _sender(fn: Callable[..., Any]) -> tuple[str, int, int]:
    return this_machine(), os.getpid(), id(fn)


def _signatures(fn: Callable[..., Any]) -> tuple[bytes, ...]:
    """One pickle that imports the user's classes, and one that carries them."""
    namespace, signature = inspect.unwrap(fn).__globals__, inspect.signature(fn)
    parameters = [
        each.replace(annotation=resolve_annotation(each.annotation, namespace))
        for each in signature.parameters.values()
    ]
    returns = resolve_annotation(signature.return_annotation, namespace)
    contents = fn.__qualname__, inspect.Signature(parameters, return_annotation=returns)
    try:
        by_name = _dump(contents)
        with users_code_by_value():
            return by_name, _dump(contents)
    except (pickle.PicklingError, TypeError) as error:
        raise DefinitionError(f"the signature of {fn.__qualname__} can't be pickled: {error}") from None


def _dump(contents: object) -> bytes:
    """Two pickles in a row: the contents, then the classes that they carry by value."""
    from ray import cloudpickle

    carried: list[type] = []

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, obj: Any) -> Any:
            reduced = super().reducer_override(obj)  # type: ignore[no-untyped-call]
            if isinstance(obj, type) and reduced is not NotImplemented and obj.__module__ != "builtins":
                carried.append(obj)
            return reduced

    pickler: Any = Pickler(file := io.BytesIO())  # type: ignore[no-untyped-call]
    pickler.dump(contents)
    pickler.dump([(cls, cls.__qualname__) for cls in carried if "<" not in cls.__qualname__])
    return file.getvalue()


@lru_cache(maxsize=256)
def _parameters(signatures: tuple[bytes, ...], script: str) -> Parameters:
    try:
        name, signature = _load(signatures[0], script)
    except (ImportError, AttributeError):
        name, signature = _load(signatures[1], script)

    def stand_in() -> None: ...

    stand_in.__qualname__ = name
    vars(stand_in)["__signature__"] = signature
    return Parameters(stand_in)


def _load(data: bytes, script: str) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    contents = unpickler.load()
    for cls, qualname in unpickler.load():
        cls.__qualname__ = qualname  # Cloudpickle drops the outer names of a nested class.
        _restore_sentinels(cls)
        classes.adopt(cls, script if cls.__module__ == "__main__" else cls.__module__)
    return contents


def _restore_sentinels(cls: type) -> None:
    """A pickled dataclass has copies of `MISSING`, which pydantic would take for defaults."""
    for field in getattr(cls, "__dataclass_fields__", {}).values():
        for name in ("default", "default_factory"):
            if type(getattr(field, name)) is type(MISSING):
                setattr(field, name, MISSING)
