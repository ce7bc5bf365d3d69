"""The base class of every layer and model."""

from __future__ import annotations

import contextlib
import dataclasses
import textwrap
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

from autodiff.functions.arguments import MemoryFormat
from autodiff.functions.creation import empty_like
from autodiff.nn import loading, mistakes, state
from autodiff.nn.checks import checks_settings, require_flag
from autodiff.nn.hooks import Hook, HookHandle, call_with_hooks
from autodiff.nn.members import Members
from autodiff.nn.parameter import Buffer, Parameter, is_lazy
from autodiff.tape import grads
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.devices import Device, DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, DTypeError, MemberNameError, MissingAttributeError, UnsupportedError
from dispatch.tensor import Checkpointing
from dispatch.wording import conversion_hint, is_from_torch, type_name

_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS: tuple[str, ...] = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOKS += ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")

twins: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""What `ad.compile` has returned for modules. Each subclasses its original's class, and is told if that changes."""


def _call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    return call_with_hooks(module, args, kwargs) if module._hooked else module.forward(*args, **kwargs)


class Module:
    """Holds parameters, buffers and other modules. Define `forward`, and call the module itself."""

    training: bool
    _parameters: Members
    _buffers: Members
    _modules: Members
    _non_persistent_buffers_set: set[str]
    _forward_pre_hooks: dict[int, Hook]
    _forward_hooks: dict[int, Hook]
    _backward_pre_hooks: dict[int, Hook]
    _backward_hooks: dict[int, Hook]
    _state_dict_pre_hooks: dict[int, Hook]
    _state_dict_hooks: dict[int, Hook]
    _load_state_dict_pre_hooks: dict[int, Hook]
    _load_state_dict_post_hooks: dict[int, Hook]
    _version = 1  # the format version of its state dict entries, which `_metadata` passes to `_load_from_state_dict`
    _hooked = False
    _global_hooks: ClassVar[dict[str, dict[int, Hook]]] = {}  # kept here because compiled steps guard a layer's class
    _compiled: Any = None
    _shown: tuple[str, ...] = ()  # the attributes that `repr` lists

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("autodiff.nn.") and "__init__" in vars(cls):
            cls.__init__ = checks_settings(cls.__init__)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if args and isinstance(args[0], Tensor):
            mistakes.refuse_data(cls, args)
        self = super().__new__(cls)
        vars(self).update({name: Members(self) for name in _MEMBERS}, training=True, _non_persistent_buffers_set=set())
        vars(self).update({name: {} for name in _HOOKS})
        return self

    def __init__(self) -> None:
        """`__new__` has done the work, so a subclass may assign members before it calls this."""

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a call of the module computes, which each subclass defines."""
        raise UnsupportedError(f"{type(self).__name__} has no forward method, so it cannot be called; define one")

    forward: Callable[..., Any] = _no_forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._compiled is not None:
                return self._compiled(self, *args, **kwargs)
            if self._hooked:
                return call_with_hooks(self, args, kwargs)
            return self.forward(*args, **kwargs)
        except Exception as error:
            mistakes.note_call(error, self, args, kwargs)
            raise

    def compile(self, **options: Any) -> None:
        """Compile this module's calls in place, with the options of `autodiff.compile`."""
        from autodiff.compiler import compile  # which imports this module

        self._compiled = compile(_call, **options)

    # Members

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _MEMBERS:
            self._replace_members(name, value)
        elif isinstance(value, Parameter) or name in self._parameters:
            self._enrol(self._parameters, name, value, Parameter)
        elif isinstance(value, Module) or name in self._modules:
            self._enrol(self._modules, name, value, Module)
        elif isinstance(value, Buffer) or name in self._buffers:
            self._enrol(self._buffers, name, value, Tensor)
            if isinstance(value, Buffer):
                self.register_buffer(name, value, value.persistent)
        else:
            super().__setattr__(name, value)
            for twin in list(twins.values()) if name == "__class__" else ():
                twin._follow_class()

    def __delattr__(self, name: str) -> None:
        for members in (self._parameters, self._buffers, self._modules):
            if name in members:
                del members[name]
                self._non_persistent_buffers_set.discard(name)
                return
        super().__delattr__(name)

    def _replace_members(self, kind: str, entries: Mapping[str, Any]) -> None:
        entries, members = dict(entries), vars(self)[kind]
        members.clear()
        members.update(entries)

    def _enrol(self, members: Members, name: str, value: Any, kind: type) -> None:
        if value is not None and not isinstance(value, kind):
            given = f"the class {value.__name__}" if isinstance(value, type) else f"a {type_name(value)}"
            raise DTypeError(f"{name!r} must be a {kind.__name__} or None, not {given}; {_hint(kind, value)}")
        if name not in members and name in vars(self):
            delattr(self, name)
        members[name] = value

    def _register(self, members: Members, name: str, value: Any, kind: type) -> None:
        if not isinstance(name, str):
            raise DTypeError(f"a member's name must be a string, not {name!r}")
        if not name or "." in name:
            raise MemberNameError(f"a member's name cannot be empty or hold a dot, as {name!r} does")
        if name not in members and hasattr(self, name):
            raise MemberNameError(f"{type(self).__name__} already has an attribute {name!r}; choose another name")
        self._enrol(members, name, value, kind)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter. None keeps the name and leaves it out of the state dict."""
        self._register(self._parameters, name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module but is not trained. It is saved if `persistent`."""
        require_flag("register_buffer: persistent", persistent)
        self._register(self._buffers, name, tensor, Tensor)
        unsaved = self._non_persistent_buffers_set
        (unsaved.discard if persistent else unsaved.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule."""
        self._register(self._modules, name, module, Module)

    register_module = add_module

    def _member(self, target: str, kind: str) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        if (member := vars(owner)[kind].get(name)) is None:
            raise MissingAttributeError(f"{type(owner).__name__} has no {name!r} among its {kind.strip('_')}")
        return member

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path, such as `"blocks.0.norm"`."""
        return self._member(target, "_modules") if target else self

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a dotted path. With `strict`, one must be there already."""
        if strict:
            self._member(target, "_modules")
        path, _, name = target.rpartition(".")
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        return self._member(target, "_parameters")

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        return self._member(target, "_buffers")

    # Walking

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each direct submodule once, with its name."""
        return _once((name, child) for name, child in self._modules.items() if child is not None)

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, parents first, with their dotted paths."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def _named(self, kind: str, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
        owners = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        found = ((_joined(path, n), x) for path, owner in owners for n, x in vars(owner)[kind].items() if x is not None)
        return _once(found) if remove_duplicate else found

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted paths. A tied one comes once, under its first name."""
        return self._named("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted paths."""
        return self._named("_buffers", prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """The direct submodules."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all below it."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once, as an optimizer takes them."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes and gradients

    def train(self, mode: bool = True) -> Self:
        """Choose training or evaluation behaviour, for dropout and batch norm, here and below."""
        if not isinstance(mode, bool):
            raise ArgumentError(f"train takes True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True, *, checkpointing: Checkpointing | None = None) -> Self:
        """Enable or freeze every parameter, and choose its checkpointing strategy."""
        require_flag("requires_grad", requires_grad)
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad, checkpointing=checkpointing)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            else:
                grads.zero(parameter)

    # Devices and dtypes

    @no_grad()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert the parameters and buffers. A descendant that overrides this method converts its own part."""
        plain, overriding = _split_at_overrides(self) if recurse else ([self], [])
        # Not through `parameters`, which a model may override to choose what its optimizer gets.
        members = (x for module in plain for x in (*module._parameters.values(), *module._buffers.values()))
        tensors = dict.fromkeys(x for x in members if x is not None)
        # All are converted before any is replaced, so that a refusal leaves the module whole.
        conversions = [(x, fn(x.detach() if is_lazy(x) else x)) for x in tensors]
        with _undone_on_error([module for top in overriding for module in top.modules()]):
            for module in overriding:
                module._apply(fn)
        for tensor, converted in conversions:
            tensor.data = converted
        return self

    def to(
        self,
        device: DeviceLike | DType | Tensor | None = None,
        dtype: DType | None = None,
        non_blocking: bool = False,
        *,
        memory_format: Any = None,
    ) -> Self:
        """Move all parameters and buffers, and convert the floating ones. They stay the same objects."""
        if isinstance(device, Tensor):
            return Module.to(self, device.device, device.dtype)
        if isinstance(device, DType):
            device, dtype = None, device
        if dtype is not None and dtypes.as_dtype(dtype).is_complex:
            if any(x.is_floating_point() for x in (*self.parameters(), *self.buffers())):
                raise DTypeError(f"Module.to cannot make real tensors complex; make the layers with dtype={dtype}")
            return self._apply(lambda x: x.to(device, dtype if x.is_complex() else None))
        if dtype is not None and not dtypes.as_dtype(dtype).is_floating_point:
            raise DTypeError(f"Module.to takes a floating dtype, not {dtype}")
        # For weights, channels last is only a hint about speed, and the kernels are written for row-major ones.
        order = memory_format if memory_format is MemoryFormat.CONTIGUOUS else None
        return self._apply(lambda x: x.to(device, dtype if x.dtype.is_floating_point else None, memory_format=order))

    def to_empty(self, *, device: DeviceLike | None, recurse: bool = True) -> Self:
        """Give every parameter and buffer new memory on `device`, without copying their values."""
        return self._apply(lambda x: empty_like(x, device=device), recurse)

    def type(self, dst_type: Any) -> Self:
        """Convert every parameter and buffer, integers too."""
        return self._apply(lambda x: x.type(dst_type))

    # The methods below do not call `self.to`, since a subclass's own `to` may call them.

    def cpu(self) -> Self:
        """`to("cpu")`."""
        return Module.to(self, "cpu")

    def cuda(self, device: DeviceLike | None = None) -> Self:
        """`to("cuda")`."""
        return Module.to(self, Device("cuda" if device is None else device))

    def float(self) -> Self:
        """`to(float32)`."""
        return Module.to(self, dtypes.float32)

    def double(self) -> Self:
        """`to(float64)`."""
        return Module.to(self, dtypes.float64)

    def half(self) -> Self:
        """`to(float16)`."""
        return Module.to(self, dtypes.float16)

    def bfloat16(self) -> Self:
        """`to(bfloat16)`."""
        return Module.to(self, dtypes.bfloat16)

    # Hooks

    def _add_hook(self, hooks: dict[int, Hook], hook: Hook, prepend: bool) -> HookHandle:
        self._hooked = True
        return HookHandle(hooks, hook, prepend)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args)` before `forward`. It may return other arguments."""
        return self._add_hook(self._forward_pre_hooks, Hook(hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> HookHandle:
        """Call `hook(module, args, output)` after `forward`. It may return another output."""
        return self._add_hook(self._forward_hooks, Hook(hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> HookHandle:
        """Call `hook(module, grad_output)` when the outputs' gradients are known. It may return others."""
        return self._add_hook(self._backward_pre_hooks, Hook(hook), prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> HookHandle:
        """Call `hook(module, grad_input, grad_output)` when the inputs' gradients are known. It may return others."""
        return self._add_hook(self._backward_hooks, Hook(hook), prepend)

    # Saving

    state_dict = state.state_dict
    register_state_dict_pre_hook = state.register_state_dict_pre_hook
    register_state_dict_post_hook = state.register_state_dict_post_hook
    load_state_dict = loading.load_state_dict
    register_load_state_dict_pre_hook = loading.register_load_state_dict_pre_hook
    register_load_state_dict_post_hook = loading.register_load_state_dict_post_hook

    # Libraries written for PyTorch call or override these private names.
    _save_to_state_dict = state.save_own
    _load_from_state_dict = loading.load_own
    _register_state_dict_hook = state.register_replacing_hook
    _register_load_state_dict_pre_hook = loading.register_bare_pre_hook

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, **{kind: Members(self) for kind in _MEMBERS})
        for kind in _MEMBERS:
            vars(self)[kind].update(attributes[kind])

    # Printing

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines() + [f"({name}): {child!r}" for name, child in self._modules.items()]
        body = "\n".join(lines)
        if self._modules or len(lines) > 1:
            body = f"\n{textwrap.indent(body, '  ')}\n"
        return f"{self._get_name()}({body})"


def _hint(kind: type, value: Any) -> str:
    """What to do with a value that cannot be a member of this kind."""
    if kind is Module:
        return mistakes.module_hint(value)
    if kind is Parameter and not is_from_torch(value):
        return "wrap it in nn.Parameter, or .copy_() it in under no_grad"
    return conversion_hint(value)


def _split_at_overrides(root: Module) -> tuple[list[Module], list[Module]]:
    """The modules that `root._apply` converts itself, and the topmost ones below it with an `_apply` of their own."""
    plain, seen = [root], {root}
    overriding: list[Module] = []
    for module in plain:  # the list grows during the loop
        for child in module.children():
            if child not in seen:
                seen.add(child)
                (plain if type(child)._apply is Module._apply else overriding).append(child)
    return plain, overriding


@contextlib.contextmanager
def _undone_on_error(modules: list[Module]) -> Iterator[None]:
    """If the block raises, restore each module's tensors, and those tensors' values and gradients."""
    held = [(module, name, x) for module in modules for name, x in vars(module).items() if isinstance(x, Tensor)]
    gradients = [(x, x.grad) for _, _, x in held if x.is_leaf and x.grad is not None]
    values = [
        (x, x.data) for x in (*(x for _, _, x in held if x.is_leaf), *(g for _, g in gradients if not g.is_sparse))
    ]
    try:
        yield
    except BaseException:
        for module, name, x in held:
            setattr(module, name, x)
        for x, data in values:
            x.data = data
        for x, grad in gradients:
            x.grad = grad
        raise


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _once(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, member in named:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member


Layer = TypeVar("Layer", bound=Module)


@dataclass_transform(eq_default=False)
def settings(cls: type[Layer]) -> type[Layer]:
    """Give a layer a constructor that only stores its annotated fields, which `repr` then shows."""
    layer: Any = dataclasses.dataclass(cls, eq=False, repr=False, match_args=False)
    layer.__init__ = checks_settings(layer.__init__)
    layer._shown = tuple(field.name for field in dataclasses.fields(layer))
    return layer
