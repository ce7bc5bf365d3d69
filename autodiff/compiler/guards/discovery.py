"""Finds all that a call's Python can read or write, and guards it.

Python code gets at an object only through its arguments, its closure, the globals that it names, the attributes that
it names, and the items of containers. So the search starts from the function and its arguments, and is widened each
time that a new piece of code is about to run, before it can change anything: a function's variables are followed only
if it runs, and an object's attributes only if some code that runs spells their names.

That closure is complete unless something can go round it: code in C with state or effects of its own, or reflection.
Meeting one, or any object of a kind that is not listed here, is an *obstacle*, and the call is not replayed.

The project's own code may use `getattr` and `vars`, so its names do not tell what it reads. An object that is passed to
it is therefore guarded *whole*, which is by all of its attributes, and so is the data in the project's classes.
"""

from __future__ import annotations

import enum
import functools
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable
from functools import partial
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from autodiff.autograd.passes import backward, observers
from autodiff.base.variants import Paired, unpaired
from autodiff.compiler.guards import kinds, locations
from autodiff.compiler.guards.check import MISSING, Extent, Guards, Location
from autodiff.compiler.guards.names import names_in, nested, spelled_by_own
from autodiff.functions import arguments
from autodiff.functions.methods import Methods
from autodiff.nn.modules.module import Module
from autodiff.nn.parameter import Parameter
from autodiff.optim.optimizer import Optimizer
from autodiff.tape import anomaly, mutation
from autodiff.tensor_class import Tensor
from dispatch import dtypes, settings
from dispatch.devices import Device
from dispatch.fusion import providers
from dispatch.wording import warn_user

MOST_GUARDS = 50_000
_WARNS = "it gives a warning, which a replay would not; mend its cause"

# The process-wide choices that a capture or its plan depends on.
_SETTINGS = {
    settings: "threads deterministic matmul_precision",
    dtypes: "_default_float",
    arguments: "_default_device",
    anomaly: "enabled",
    providers: "_registered",
}

# The project's own registries of hooks: the function that reads one, a label, and the registry.
_HOOKS: tuple[tuple[Callable[..., Any], str, Collection[Any]], ...] = (
    (mutation.set_requires_grad, "the hooks of frozen tensors", mutation.resting),
    (backward, "what goes around a backward pass", observers),
)


class _Scope:
    """An object, a class or a module, whose attributes are guarded as code comes to name them."""

    def __init__(self, label: str, owner: Any, is_read_by_us: bool) -> None:
        self.label, self.owner = label, owner
        self.is_read_by_us = is_read_by_us  # whether the names in the project's own code are guarded on it too
        self.guarded: set[str] = set()


class GuardDiscovery:
    def __init__(self, meet: Callable[[str], None], given: Container[Any] | None) -> None:
        """`meet` is told of each obstacle, and the search goes on past it. `given` has a real call's storages."""
        self.guards, self._meet, self._given = Guards(), meet, given
        self.objects: dict[int, Any] = {}
        self.optimizers: list[Optimizer] = []
        self._unvisited: deque[tuple[str, Any]] = deque()
        self._scopes: list[_Scope] = []
        self._partial: dict[int, tuple[_Scope, list[str]]] = {}  # objects not guarded whole, with their attributes
        self._attributes: set[str] = set()  # the attribute names in the user's code
        self._methods = {"keys"}  # the method names in the user's code; `dict` and `**` call `keys`
        self._layer_names: set[str] = set()  # the attribute names in the project's own code
        self._ran: dict[int, CodeType] = {}
        self._defined: set[int] = set()  # code that is nested in the user's that ran
        self._waiting: dict[int, list[FunctionType]] = defaultdict(list)  # by their code, which has not run
        self._deferred: dict[int, list[Callable[[], Any]]] = defaultdict(list)  # by code, guards added if it runs
        self._variables: set[tuple[int, str]] = set()
        self._line = ""
        self.handler: str | None = None  # a line of code that has run, and that may handle an exception

    def start(self, function: Any, arguments: list[Any]) -> None:
        providers.providers()  # which registers the built-in ones
        for module, names in _SETTINGS.items():
            for name in names.split():
                self.guards.add_location(locations.entry(f"the setting {name.strip('_')}", vars(module), name))
        self._guard(locations.attribute('the meaning of "cuda"', Device, "_cuda_means"))
        for reader, label, hooks in _HOOKS:  # a dry run need not restore these registries
            self._when_it_runs(reader, partial(self.guards.add_extent, Extent(label, hooks, list(hooks))))
        self._when_it_runs(warn_user, partial(self._obstacle, _WARNS))  # even if it is filtered out for now
        given = [(type(x).__name__, x) for x in arguments]
        self.add([(getattr(function, "__name__", "model"), function), *given, ("Tensor", Tensor)])

    def add(self, roots: list[tuple[str, Any]]) -> None:
        """Guard objects that the call is given, each with a label."""
        self._unvisited += roots
        self._search()
        self.objects.update((id(x), x) for _, x in roots)  # a signature may name even a constant by its id

    def tensor_names(self) -> dict[Tensor, str]:
        """How each tensor was reached. A parameter that was first found in an optimizer is named by its layer."""
        layers = [scope for scope in reversed(self._scopes) if isinstance(scope.owner, Module)]
        by_layer = {id(unpaired(x)): f"{at.label}.{name}" for at in layers for name, x in at.owner._parameters.items()}
        return {
            x: by_layer.get(id(x), label) if label.startswith(_IN_OPTIMIZER) else label
            for x, label in self.guards.tensors.items()
        }

    # Code

    def enter(self, frame: FrameType) -> None:
        """A function is about to run."""
        code = frame.f_code
        if code.co_name == "__getattr__" and code.co_argcount == 1:
            self._absent(frame.f_locals[code.co_varnames[0]])
        elif (importer := kinds.importer(frame)) and id(importer) in self._ran and self._given is not None:
            # An import may read files or fail, so it counts as a change. Once done, `import` skips importlib.
            self.guards.add_location(Location("what is imported, or calls importlib", object, lambda _: None))
        is_handed = kinds.is_replayable(code.co_filename) and kinds.reads_layers(code.co_filename)
        if (id(code) in self._ran and not is_handed) or kinds.serves_the_engine(frame):
            return
        if is_handed:
            self._handed_over(frame)
        if id(code) in self._ran:
            return
        if kinds.is_own(code.co_filename):
            self._enter_own(frame)
        elif id(code) in self._waiting or id(code) in self._defined:
            self._enter_users(frame)
        else:
            if code.co_name == "_showwarnmsg":
                self._obstacle(_WARNS)
            elif not kinds.is_infrastructure(frame):
                self._line = f"{code.co_filename}:{code.co_firstlineno}"
                self._obstacle(f"{code.co_name} is called from somewhere that cannot be guarded, such as a hook")
            return
        self._ran[id(code)] = code
        for guard in self._deferred.pop(id(code), ()):
            guard()
        for function in self._waiting.pop(id(code), ()):
            self._open(function)
        self._search()

    def _absent(self, name: str) -> None:
        """Guard a name that a module may be about to import. That is a change, so the next call guards its value."""
        for scope in self._scopes:
            if isinstance(scope.owner, ModuleType) and name not in vars(scope.owner):
                self._attribute(scope, name)

    def _handed_over(self, frame: FrameType) -> None:
        """Guard every attribute of the arguments of one of the project's functions, and the class of its `self`.

        `Module`'s methods are exempt, apart from `extra_repr`, since they read only what `Module` itself has set. So a
        user's model may keep a counter that no step reads.
        """
        kind: Any = type(frame.f_locals.get("self"))
        if kinds.is_exported(kind):
            self.add([(kind.__name__, kind)])
        if frame.f_globals.get("__name__") != Module.__module__ or frame.f_code is Module.extra_repr.__code__:
            for value in list(frame.f_locals.values()):
                self._whole(value)

    def _whole(self, owner: Any) -> None:
        """Guard every attribute of an object, of its classes, and of the objects that it holds, other than modules."""
        if id(owner) not in self._partial:
            return
        scope, names = self._partial.pop(id(owner))
        for name in names:
            self._attribute(scope, name)
        self._search()
        held = [x for x in map(getattr(owner, "__dict__", {}).get, names) if not isinstance(x, Module)]
        for other in (*held, *(owner.__bases__ if isinstance(owner, type) else [type(owner)])):
            self._whole(other)

    def _enter_own(self, frame: FrameType) -> None:
        code = frame.f_code
        if not kinds.is_replayable(code.co_filename):
            self._obstacle(f"it calls {code.co_qualname}, which a replay would leave out")
        elif kinds.reads_layers(code.co_filename):
            self._spell(self._layer_names, spelled_by_own(code))
            if "param_groups" in code.co_names and code.co_qualname.partition(".<")[0] not in _UPDATES:
                self._spell(self._attributes, ["param_groups"])
            for namespace, name in kinds.public_names(frame):  # users may patch these, such as `F.relu` in a layer
                self._variable(f"{namespace['__name__']}.{name}", namespace, name)

    def _variable(self, label: str, namespace: dict[str, Any], name: str) -> None:
        if (id(namespace), name) not in self._variables:
            self._variables.add((id(namespace), name))
            self._guard(locations.entry(label, namespace, name))

    def _enter_users(self, frame: FrameType) -> None:
        code, names = frame.f_code, names_in(frame.f_code)
        self._line = f"{code.co_filename}:{code.co_firstlineno}"
        self._defined.update(map(id, nested(code)))
        for name in sorted(filter(kinds.is_reflective, names.attributes | names.methods)):
            self._obstacle(f"it uses .{name}, which can read attributes that it does not name")
        if names.catches or code.co_name == "__exit__":
            self.handler = self._line
        self._globals(code, frame.f_globals, frame.f_builtins)
        for name in _importable(names.imports, frame.f_globals.get("__package__")):
            self._variable(name, sys.modules, name)
        self._spell(self._attributes, names.attributes)
        self._spell(self._methods, names.methods)
        if self.handler:  # it may catch the error from calling what is None or absent, and that may be set later
            self._spell(self._attributes, self._methods)

    def _globals(self, code: CodeType, variables: dict[str, Any], builtins: dict[str, Any]) -> None:
        for name in sorted(names_in(code).variables):
            self._variable(name, variables, name)
            if name not in variables:
                self._variable(name, builtins, name)

    def _spell(self, known: set[str], names: Iterable[str]) -> None:
        if new := set(names) - known:
            known |= new
            for scope in self._scopes:
                if scope.is_read_by_us or known is not self._layer_names:
                    self._widen(scope, new)

    def _function(self, label: str, function: FunctionType) -> None:
        code = function.__code__
        if function is enum.property.__get__:  # which reads only a member's name or value, and the latter is guarded
            return
        self._scope(label, function)
        if kinds.is_own(code.co_filename):
            self._when_it_runs(function, partial(self._defaults, function))
            if not kinds.is_own_definition(function):  # so it may have closed over the user's objects
                self._closure(function)
        elif id(code) in self._ran:
            self._open(function)
        else:
            self._waiting[id(code)].append(function)

    def _open(self, function: FunctionType) -> None:
        self.guards.add_location(locations.field(f"the code of {function.__name__}", function, "__code__"))
        self._defaults(function)
        untyped: Any = function  # mypy knows of `__builtins__` only while its cache is cold
        self._globals(function.__code__, function.__globals__, untyped.__builtins__)
        self._closure(function)

    def _defaults(self, function: FunctionType) -> None:
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                self._guard(locations.field(f"a default of {function.__name__}", function, part))

    def _closure(self, function: FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if id(cell) not in self.objects:
                self.objects[id(cell)] = cell
                self._guard(locations.cell(name, cell))

    # Data

    def _guard(self, location: Location) -> None:
        self._unvisited.append((location.label, self.guards.add_location(location)))

    def _search(self) -> None:
        while self._unvisited:
            label, value = self._unvisited.popleft()
            if id(value) in self.objects or value is MISSING or kinds.is_constant(value):
                continue
            self.objects[id(value)] = value
            self._visit(label, value)

    def _visit(self, label: str, value: Any) -> None:
        kind = type(value)
        self._items(label, value)  # whatever else it is, such as a member of an enum
        if kind is FunctionType:
            self._function(label, value)
        elif kind in kinds.PARTS:
            self._unvisited += [(label, getattr(value, part)) for part in kinds.PARTS[kind]]
            if kind is partial:
                self._scope(label, value)
        elif kind is BuiltinMethodType and isinstance(value.__self__, kinds.CONTAINERS):
            self._unvisited.append((label, value.__self__))
        elif issubclass(kind, ModuleType):
            scope = self._scope(label, value)
            if type(vars(value).get("__getattr__")) is not FunctionType:  # a Python one is traced if it runs
                self._attribute(scope, "__getattr__")
            if kind is not ModuleType:  # a subclass may hold attributes too
                self._unvisited.append((label, kind))
        elif issubclass(kind, type):
            self._class(label, value)
        elif issubclass(kind, Tensor):
            self._tensor(label, value)
        elif issubclass(kind, enum.Enum):
            self._attribute(self._scope(label, value), "_value_")
            self._unvisited.append((label, kind))
        elif kind is functools.cached_property and kinds.is_own_module(value.func.__module__):
            pass  # it only adds an attribute, which the guard on an outside instance's attributes notices
        elif kind not in kinds.FIELDS:
            self._instance(label, value)

    def _tensor(self, label: str, tensor: Tensor) -> None:
        if isinstance(tensor, Paired):  # a complex tensor holds the same real tensor all its life
            self._unvisited.append((label, tensor.pairs))
        else:
            self._values(label, tensor)
        self._scope(label, tensor)
        self._unvisited.append((label, type(tensor)))

    def _values(self, label: str, tensor: Tensor) -> None:
        self.guards.add_tensor(label, tensor)
        if not kinds.is_plain_leaf(tensor):
            self._obstacle(f"{label} has a history or a hook, which a replay would not reach; .detach() it")
        if tensor.storage in (self._given or ()):
            self._obstacle(f"{label} shares memory with an argument; pass a .clone(), or an index")

    def _class(self, label: str, cls: type) -> None:
        is_own = kinds.is_own_module(cls.__module__)
        if not (is_own or kinds.is_written_in_python(cls)):
            return self._unknown(label, f"the class {cls.__name__}")
        if hooks := {x for x in kinds.UNSEEN_HOOKS & vars(cls).keys() if not kinds.is_own_definition(vars(cls)[x])}:
            return self._unknown(label, f"a {cls.__name__}, which has a {min(hooks)}")
        scope = self._scope(cls.__name__, cls, is_read_by_us=not is_own)  # our own classes' data is guarded below
        trusted = sys.stdlib_module_names if is_own else ()  # a user's mixin may be among our own classes' bases too
        related = [x for x in (*cls.__bases__, type(cls)) if x.__module__.partition(".")[0] not in trusted]
        self._unvisited += [(label, x) for x in related]
        if not is_own:
            self._spell(self._attributes, vars(cls).get("__match_args__", ()))
        data = [name for name, member in vars(cls).items() if kinds.is_class_data(name, member)]
        self._partial[id(cls)] = scope, data
        for name, member in list(vars(cls).items()):
            if kinds.is_implicit(name, member) or (is_own and name in data):
                self._attribute(scope, name)
            # A method may be called without being named. A patch to one of `Methods` lands in `Tensor`.
            for function in () if cls in Methods.__mro__ else kinds.functions_in(member):
                self._when_it_runs(function, partial(self._attribute, scope, name))
                if not kinds.is_own_definition(function):
                    self._unvisited.append((label, function))

    def _when_it_runs(self, function: Callable[..., Any], guard: Callable[[], Any]) -> None:
        if id(function.__code__) in self._ran:
            guard()
        else:
            self._deferred[id(function.__code__)].append(guard)

    def _instance(self, label: str, value: Any) -> None:
        kind: Any = type(value)
        if declaring := [x for x in kind.__mro__ if "_guarded" in vars(x) and kinds.is_own_module(x.__module__)]:
            for name in declaring[0]._guarded:  # one of the project's classes, which says what its calls depend on
                self._guard(locations.field(label, value, name))
            self._scope(label, value)
            if not kinds.is_own_module(kind.__module__) or hasattr(value, "__wrapped__"):  # users may add to it
                self._unvisited.append((label, kind))
            return
        if not all(kinds.is_written_in_python(cls) or cls in (*kinds.CONTAINERS, object) for cls in kind.__mro__):
            is_function = callable(value) and hasattr(value, "__name__")
            return self._unknown(label, "a function that may have effects" if is_function else f"a {kind.__name__}")
        self._unvisited.append((label, kind))
        if kind not in kinds.CONTAINERS or hasattr(value, "__dict__"):
            is_read_by_us = any(kinds.is_own_module(cls.__module__) for cls in kind.__mro__)
            names = [x for x in (*getattr(value, "__dict__", ()), *locations.slots(value)) if x not in _BOOKKEEPING]
            self._partial[id(value)] = (scope := self._scope(label, value, is_read_by_us)), sorted(names)
            for name in (*value._parameters, *value._buffers) if isinstance(value, Module) else ():
                self._attribute(scope, name)  # now, since `functional_call` may replace them for a while
            if hooks := kinds.UNSEEN_HOOKS.intersection(names):
                self._unknown(label, f"a {kind.__name__}, which has a {min(hooks)}")
            if isinstance(value, SimpleNamespace):  # its methods are in C, and read every attribute
                self._whole(value)

    def _items(self, label: str, container: Any) -> None:
        if not issubclass(type(container), tuple | frozenset | list | dict | set | deque):
            return
        if self.guards.size + len(items := locations.Items(container)) > MOST_GUARDS:
            return self._obstacle(f"{label} holds too many items to check at each call; pass in only what is needed")
        if isinstance(container, tuple | frozenset):
            self._unvisited += [(f"{label}[{n}]", x) for n, x in enumerate(items)]
            return
        for extent in locations.extents(label, container):
            self.guards.add_extent(extent)
            self._unvisited += zip(locations.item_labels(label, container), extent.items or ())
        if isinstance(container, defaultdict):
            self._guard(locations.field(label, container, "default_factory"))

    def _scope(self, label: str, owner: Any, is_read_by_us: bool = False) -> _Scope:
        scope = _Scope(label, owner, is_read_by_us)
        for location in locations.identity(label, owner):
            self.guards.add_location(location)
        if hasattr(owner, "__dict__") and not isinstance(owner, ModuleType) and owner is not Methods:
            self.guards.add_extent(locations.attribute_count(label, owner))
        if type(owner) not in (Tensor, Parameter) or vars(owner):  # most tensors have nothing to widen
            self._scopes.append(scope)
        self._widen(scope, self._attributes | self._methods | (self._layer_names if is_read_by_us else set()))
        return scope

    def _widen(self, scope: _Scope, names: set[str]) -> None:
        """Guard the `names` that may be read from a scope. The guard on its attribute count catches a new attribute."""
        owner = scope.owner
        members = getattr(owner, "__dict__", {})
        fields = locations.DESCRIPTIONS if isinstance(owner, type | FunctionType) else locations.slots(owner)
        readable = names & (members.keys() | fields)
        if isinstance(owner, ModuleType):  # its attributes are not counted, so absent names need guards too
            readable |= names & self._attributes
        for name in sorted(readable):
            if self._may_be_read(scope, name, members.get(name, MISSING)):
                self._attribute(scope, name)

    def _may_be_read(self, scope: _Scope, name: str, value: Any) -> bool:
        if name in self._attributes:
            return True
        if name in self._methods and type(value) not in kinds.IMMUTABLE:  # `trainer.step` is not `optimizer.step()`
            return True
        # The project's own methods are guarded only if they run.
        is_own_method = isinstance(scope.owner, type) and any(kinds.functions_in(value))
        return scope.is_read_by_us and name in self._layer_names and not is_own_method

    def _attribute(self, scope: _Scope, name: str) -> None:
        if isinstance(scope.owner, Optimizer) and name not in self._attributes and name in _OPTIMIZERS_OWN:
            self._optimizer(scope)
        elif name not in scope.guarded:
            scope.guarded.add(name)
            self._guard(locations.attribute(f"{scope.label}.{name}", scope.owner, name))

    def _optimizer(self, scope: _Scope) -> None:
        """The project reads settings as run-time numbers, so that a schedule changes no guard."""
        label, optimizer = scope.label, scope.owner
        if not any(x is optimizer for x in self.optimizers):
            groups = self.guards.add_location(locations.attribute(f"{label}.param_groups", optimizer, "param_groups"))
            for extent in locations.extents(f"{label}.param_groups", groups):
                self.guards.add_extent(extent)
            self.optimizers.append(optimizer)
            for group in groups:
                self._guard(locations.entry(_IN_OPTIMIZER + label, group, "params"))
            if self._given is not None:  # a dry run leaves the state that it makes, as its plan refers to that
                self._guard(locations.attribute(f"{label}.state", optimizer, "_state"))

    def _unknown(self, label: str, what: str) -> None:
        self._obstacle(f"{label} is {what}, which cannot be guarded; use it outside, and pass in what it gives")

    def _obstacle(self, reason: str) -> None:
        self._meet(f"{self._line}: {reason}" if self._line else reason)


_BOOKKEEPING = {name for name in vars(Module()) if name.startswith("_")}  # our own code reads these by name
_IN_OPTIMIZER = "the parameters of "
_OPTIMIZERS_OWN = ("param_groups", "defaults", "_state", "_placed", "_epoch")

# The project's code that takes only parameters and run-time numbers from an optimizer's groups.
_UPDATES = ("Optimizer._params", "BuiltInOptimizer.step", "BuiltInOptimizer._state_replaced")


def _importable(names: Iterable[str], package: str | None) -> list[str]:
    """The modules that these names may stand for in an import, absolute or relative. `import a.b` gives `a`."""
    parents = list(itertools.accumulate(package.split("."), "{}.{}".format)) if package else []
    found = {x for name in names for x in (name, name.partition(".")[0], *(f"{parent}.{name}" for parent in parents))}
    return sorted(found.union(parents) if found else ())
