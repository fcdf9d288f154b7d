"""Changes what a built-in function or a bound method does, while it stays the same object.

Setting `time.time` would miss every reference that was taken before, such as `from time import time` or
`default_factory=datetime.now`. So this rewrites the pointers inside the object, by CPython's layout of it.
No Python code is called through ctypes, and exceptions and signals behave as they do in any other call.
"""

import ctypes
import gc
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from importlib import import_module
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

from forerun.workflows.vm.patching import when_imported, wrap

# Makes a function's replacement, from a copy of the real one.
Replacer = Callable[[Any], Callable[..., Any]]

_Word = ctypes.c_size_t
_FASTCALL_WITH_KEYWORDS = 0x82
_FROZEN_BY_PYTHON = 1000  # Python 3.12 sets a few hundred of its own objects aside.
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, _Word, ctypes.py_object, ctypes.py_object, _Word)(
    ("PyCMethod_New", ctypes.pythonapi)
)
_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
# Its parameters are those of a C method, so as one it calls the object that the method is bound to.
_CALL_SELF = ctypes.cast(ctypes.pythonapi.PyObject_Vectorcall, ctypes.c_void_p).value


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", _Word), ("function", _Word), ("flags", ctypes.c_int), ("doc", _Word))


def _fields(function: object, count: int) -> Any:
    """The first pointers after an object's header."""
    return (_Word * count).from_address(id(function) + object.__basicsize__)


class _Swap:
    """One function, with the pointers that it has when it is real and when it is replaced."""

    def __init__(self, function: Any, replacer: Replacer) -> None:
        self.function = function
        if type(function) is MethodType:
            replacement = replacer(MethodType(function.__func__, function.__self__))
            unbound = wraps(function.__func__)(lambda _, /, *args, **kwargs: replacement(*args, **kwargs))
            self._model: Any = MethodType(unbound, function.__self__)
            self._places = [0]  # im_func
            _keep_for_ever(unbound)
        else:
            self._model = self._builtin_like(function, replacer)
            self._places = [0, 1, 4]  # m_ml, m_self and vectorcall
        self._count = self._places[-1] + 1
        self._real = _fields(function, self._count)[:]

    def turn(self, on: bool) -> None:
        fields = _fields(self.function, self._count)
        source, words = _fields(self._model, self._count) if on else self._real, fields[:]
        for place in self._places:
            words[place] = source[place]
        fields[:] = words  # This is one step for other threads, which never see half of a change.

    def _builtin_like(self, function: Any, replacer: Replacer) -> Any:
        owner, (definition, bound_to) = function.__self__, _fields(function, 2)
        if bound_to != id(owner):
            raise RuntimeError("Forerun doesn't know how this Python lays out its built-in functions")
        stand_in = _stand_in(owner, replacer(_new_builtin(definition, owner, function.__module__, 0)))
        _keep_for_ever(stand_in)  # `function` will point to it without counting a reference.
        real = _MethodDef.from_address(definition)
        _keep_for_ever(ours := _MethodDef(real.name, _CALL_SELF, _FASTCALL_WITH_KEYWORDS, real.doc))
        return _new_builtin(ctypes.addressof(ours), stand_in, None, 0)


def _stand_in(owner: object, call: Callable[..., Any]) -> object:
    """A callable `__self__` for a built-in, with which it keeps its qualified name and pickles as before."""
    members: dict[str, Any] = {"__call__": staticmethod(call)}
    if isinstance(owner, ModuleType):
        members["__reduce__"] = lambda self: (import_module, (owner.__name__,))
        return type("module", (ModuleType,), members)(owner.__name__)
    members["__reduce__"] = lambda self: (operator.getitem, ((owner,), 0))
    return type((owner if isinstance(owner, type) else type(owner)).__qualname__, (), members)()


class Swaps:
    """Functions that are replaced together, and put back together.

    `functions` has a replacer for each object and the name of its function or method. `class_methods` has the
    same for classes that are written in C.
    """

    def __init__(
        self,
        functions: Mapping[tuple[Any, str], Replacer],
        class_methods: Mapping[tuple[type, str], Replacer],
    ) -> None:
        self._lock = threading.RLock()
        self._swaps: dict[int, _Swap] = {}
        self._is_on = False
        for (cls, name), replacer in class_methods.items():
            method = _ClassMethod(vars(cls)[name], partial(self._add, replacer=replacer))
            gc.get_referents(vars(cls))[0][name] = method
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))
        kinds, names = (BuiltinFunctionType, MethodType), {name for _, name in (*functions, *class_methods)}
        for each in [each for each in _all_objects() if type(each) in kinds]:
            if _name_of(each) in names:
                self._add_if_listed(each, functions, class_methods)

    def apply(self, undo: ExitStack) -> None:
        self._turn(True)
        undo.callback(self._turn, False)
        when_imported(undo, "_time_machine", partial(self._make_way_for, undo))

    def _make_way_for(self, undo: ExitStack, time_machine: ModuleType) -> None:
        """time-machine rewrites the same functions. Given ours, it would crash the process."""

        def with_real_functions(original: Callable[[], None]) -> None:
            with self._lifted():
                original()

        for name in ("patch", "unpatch"):
            wrap(undo, time_machine, name, with_real_functions)

    @contextmanager
    def _lifted(self) -> Iterator[None]:
        with self._lock:
            was_on = self._is_on
            self._turn(False)
            try:
                yield
            finally:
                self._turn(was_on)

    def _add_if_listed(
        self, function: Any, functions: Mapping[Any, Replacer], class_methods: Mapping[Any, Replacer]
    ) -> None:
        owner = function.__self__
        for (listed, name), replacer in functions.items():
            if owner is listed and name == function.__name__:
                self._add(function, replacer)
        if type(function) is BuiltinFunctionType and isinstance(owner, type):
            for (cls, name), replacer in class_methods.items():
                if issubclass(owner, cls) and name == function.__name__:
                    self._add(function, replacer)

    def _add(self, function: Any, replacer: Replacer) -> None:
        with self._lock:
            if id(function) not in self._swaps:
                swap = self._swaps[id(function)] = _Swap(function, replacer)
                swap.turn(self._is_on)

    def _turn(self, on: bool) -> None:
        with self._lock:
            self._is_on = on
            for swap in self._swaps.values():
                swap.turn(on)


def _all_objects() -> list[Any]:
    """The collector doesn't list what `gc.freeze` has set aside, as servers do before they fork."""
    if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        return gc.get_objects()
    gc.unfreeze()
    found = gc.get_objects()
    gc.freeze()
    return found


def _name_of(function: Any) -> str:
    """A method may be made of any callable, and asking that for its name could run anything."""
    is_plain = type(function) is BuiltinFunctionType or type(function.__func__) is type(_name_of)
    return str(function.__name__) if is_plain else ""


class _ClassMethod:
    """Gives out one object for each class, where Python makes a new one at each look-up.

    It stays in its class for good, so that only the first `Swaps` has to search the heap for such objects.
    """

    def __init__(self, original: Any, note: Callable[[Any], None]) -> None:
        self._original, self._note = original, note
        self._bound: dict[type, Any] = {}

    def __get__(self, instance: object, cls: type) -> Any:
        if cls not in self._bound:
            self._note(method := self._original.__get__(None, cls))
            self._bound[cls] = method
        return self._bound[cls]
