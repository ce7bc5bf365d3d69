"""Every way to change a dict reaches the guards, also once the interpreter has specialised the instruction."""

import collections
import types

import pytest

import autodiff as ad
from autodiff.base import dict_versions
from tests.autodiff.compiler.twins import as_eager, settle

X = ad.tensor([-1.0, 2.0])
HOT = 200  # runs of an instruction, well past the point where it is specialised


class Holder:
    def __init__(self):
        self.first, self.scale = 0, 1


def set_attribute(holder, value):
    holder.scale = value


EDITS = {
    "attribute": set_attribute,
    "setattr": lambda holder, value: object.__setattr__(holder, "scale", value),
    "item": lambda holder, value: vars(holder).__setitem__("scale", value),
    "update": lambda holder, value: vars(holder).update(scale=value),
    "merge": lambda holder, value: (vars(holder).clear(), vars(holder).update({"first": 0, "scale": value})),
    "pop": lambda holder, value: (vars(holder).popitem(), vars(holder).setdefault("scale", value)),
    "new dict": lambda holder, value: setattr(holder, "__dict__", {"first": 0, "scale": value}),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@as_eager
def test_an_instance(compile, edit):
    holder = Holder()
    step = compile(lambda x: x * holder.scale)
    for value in range(HOT):
        edit(holder, value)
    yield from settle(step, X)
    edit(holder, -1)
    yield step(X)


@as_eager
def test_a_global_beside_one_that_keeps_changing(compile):
    script = types.ModuleType("script")
    exec("def step(x): return x * scale\ndef count(n):\n global calls; calls = n", vars(script))
    script.scale, step = 2, compile(script.step)
    yield from settle(step, X)
    for n in range(HOT):
        script.count(n)
        yield step(X)
    script.scale = 3
    yield step(X)


@as_eager
def test_an_ordered_dict_that_is_only_reordered(compile):
    scales = collections.OrderedDict(a=2, b=3)
    step = compile(lambda x: x * next(iter(scales.values())))
    yield from settle(step, X)
    scales.move_to_end("a")
    yield step(X)


def test_only_a_changed_dict_is_dropped():
    first, second, cls = {"a": 1}, {"a": 1}, type("Class", (), {})
    dicts = [first, second, dict_versions.dict_behind(vars(cls))]
    versions = dict_versions.DictVersions([*dicts, None, [1]])
    assert versions.are_unchanged() and len(versions.followed) == 3 * dict_versions.ARE_KEPT
    second["a"] = cls.a = 2
    assert versions.are_unchanged() != dict_versions.ARE_KEPT
    assert list(map(id, versions.unchanged())) == [id(first)] * dict_versions.ARE_KEPT
