"""A damaged file gives a `FileFormatError`, or a plan that runs."""

import contextlib
import random

import numpy as np
import pytest

import autodiff as ad
from autodiff.plans import loaded
from dispatch.plan.plan import Plan
from examples.own_kernels import histogram
from tests.autodiff.plans.samples import assorted, opened, rewrite


@pytest.fixture
def path(tmp_path):
    function, arguments = assorted()
    function.plan(*arguments).save(tmp_path / "plan")
    return tmp_path / "plan"


def places(value):
    """Each container in some JSON, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def variations(value):
    if type(value) is int:
        return [value + 1, value - 1, -value - 1, 10**30, float(value), "0); }"]
    if isinstance(value, list):
        return [value[:-1], value + value[-1:], value[::-1], None]
    return ["int8", "bool", "float16", "sum", "pow", "state", 3, []] if isinstance(value, str) else [{}, [], "x", 1]


def run_or_refuse(path, arguments):
    """Whether it loaded. A plan that means something else now may refuse these arguments, or find a bad index."""
    try:
        plan = ad.load_plan(path, "cpu")
    except ad.FileFormatError:
        return False
    with contextlib.suppress(ad.ArgumentError, ad.DTypeError, ad.ShapeError, IndexError, ZeroDivisionError):
        plan(*arguments)
    return True


def outcomes(path, arguments, tries, step=1):
    metadata, description, arrays = opened(path)
    choose = random.Random(0).sample
    for owner, key in list(places(description))[::step]:
        original = owner[key]
        for owner[key] in choose(variations(original), tries):
            rewrite(path, metadata, description, arrays)
            yield run_or_refuse(path, arguments)
        owner[key] = original


@pytest.fixture
def unbuilt(monkeypatch):
    """Plan each graph, but run it in NumPy, which takes no C compiler's time."""

    def planned(graph, providers, tf32):
        Plan(graph, providers, tf32=tf32)
        return Plan(graph, (), generate=False)

    monkeypatch.setattr(loaded, "Plan", planned)


def test_every_third_field_in_turn(path, unbuilt):
    found = list(outcomes(path, assorted()[1], tries=1, step=3))
    assert 0 < sum(found) < len(found) / 2


def test_each_field_of_a_users_kernel(path, unbuilt):
    ad.compile(lambda x: histogram(x, 4, -1.0, 1.0)).plan(ad.ones(5)).save(path)
    found = list(outcomes(path, [ad.ones(5)], tries=2))
    assert 0 < sum(found) < len(found) / 2


def first(description, primitive):
    return next(node for node in description["nodes"] if node.get("primitive") == primitive)


DAMAGE = {
    "reaches elements 1 to 6": lambda d: first(d, "argsort")["operands"][0].update(offset=1),
    "reaches elements -2 to 3": lambda d: first(d, "argsort")["operands"][0].update(strides=[3, -1]),
    "reaches elements 2 to 6": lambda d: first(d, "splice").update(offset=2),
    "to one twice": lambda d: first(d, "splice").update(strides=[1, 1]),
    "some device can hold": lambda d: first(d, "full").update(shape=[2**30, 2**30]),
    "takes 2 operands": lambda d: first(d, "matmul")["operands"].pop(),
    r"\.of should be from 0": lambda d: first(d, "matmul")["operands"][0].update(of=len(d["nodes"]) - 1),
    "dim should be of type int": lambda d: first(d, "cumsum").update(dim="1"),
    "primitive should be one of": lambda d: first(d, "cumsum").update(primitive="system"),
    "a node that can replace": lambda d: d["updates"][0].__setitem__(1, d["results"][0]),
    "each argument node once": lambda d: d["arguments"].pop(),
    "nested too deeply": lambda d: [d.update(result=[d["result"]]) for _ in range(200)],
}


@pytest.mark.parametrize("words", DAMAGE)
def test_the_error_says_what_is_wrong(words, path):
    metadata, description, arrays = opened(path)
    DAMAGE[words](description)
    rewrite(path, metadata, description, arrays)
    with pytest.raises(ad.FileFormatError, match=f"cannot load .*plan: .*{words}"):
        ad.load_plan(path)


def test_damage_outside_the_description(path):
    whole, (metadata, description, arrays) = path.read_bytes(), opened(path)
    for words, damage in {
        "truncated": lambda: path.write_bytes(whole[:-5]),
        "damaged": lambda: path.write_bytes(whole.replace(b'\\"nodes\\":[', b'\\"nodes\\":?')),
        "holds no plan": lambda: ad.save({"x": ad.ones(1)}, path),
        "format 2.*upgrade": lambda: rewrite(path, metadata | {"autodiff.plan.format": "2"}, description, arrays),
        "is missing": lambda: rewrite(path, metadata, description, {}),
        "is not a": lambda: rewrite(path, metadata, description, dict.fromkeys(arrays, np.zeros(1))),
    }.items():
        damage()
        with pytest.raises(ad.FileFormatError, match=words):
            ad.load_plan(path)


def test_an_absent_device_is_not_damage(path):
    with pytest.raises(ad.DeviceUnavailableError, match="pass a device that is here"):
        ad.load_plan(path, "opencl:99")
