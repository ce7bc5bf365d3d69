"""Fixtures that run a test on each device that works here."""

import contextlib
import gc
import os
import signal
import zlib

os.environ.setdefault("AUTODIFF_JUNK", "1")

import pytest
from hypothesis.internal.conjecture import providers

import autodiff as ad
from dispatch.execute import active, cut
from dispatch.tiering.eager_plans import EagerPlans

KINDS = os.environ.get("AUTODIFF_TEST_DEVICES", "cpu,opencl,cuda").split(",")
REQUIRED = {"cpu", "opencl"} if os.environ.get("CI") else {"cpu"}

SLOW_DEVICES = {"opencl", "modest", "emulated"}
SLOW_FILES = ("tests/autodiff/plans/test_c_", "tests/autodiff/distributed/")
ON_EVERY_DEVICE = ("tests/backends/", "tests/parity/test_table.py")

# A job in the background starts with Ctrl-C ignored, and would pass that on to the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Hypothesis also draws the constants that it finds in our source, so that any edit would change every seeded example.
providers.is_local_module_file = lambda path: False


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run a fixed share of the tests")


def is_slow(item):
    """Whether a test is left to `make test-slow`, since its time goes to building kernels or to starting MPI."""
    path = item.path.relative_to(item.config.rootpath).as_posix()
    given = [x for x in getattr(getattr(item, "callspec", None), "params", {}).values() if isinstance(x, str)]
    builds = not SLOW_DEVICES.isdisjoint([*given, *item.fixturenames])
    return path.startswith(SLOW_FILES) or (builds and not path.startswith(ON_EVERY_DEVICE))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    for item in filter(is_slow, items):
        item.add_marker("slow")
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % config.getoption("--one-in") == 0]


def pytest_collection_finish():
    """The modules and the tests' parameters stay to the end, so the collector need not search them again and again."""
    gc.collect()
    gc.freeze()
    young, *older = gc.get_threshold()
    gc.set_threshold(10 * young, *older)


def device_of(kind):
    """The first device of a kind. Its absence is a skip, unless CI must have it."""
    try:
        return ad.zeros(1, device=kind).device
    except ad.DeviceUnavailableError as error:
        if kind in REQUIRED:
            raise
        pytest.skip(str(error))


@pytest.fixture(params=KINDS)
def device(request):
    return device_of(request.param)


@pytest.fixture(params=KINDS)
def other_device(request):
    return device_of(request.param)


@pytest.fixture(autouse=True)
def settings_at_their_defaults():
    ad.default_generator.manual_seed(0)
    # Eager and lazy mode keep the kernels that they build, so a test's rounding would depend on the tests before it.
    cut()
    active.traces.clear()
    active.eager_plans = EagerPlans()
    yield
    ad.set_float32_matmul_precision("highest")


@pytest.fixture(autouse=True)
def eager_if_marked(request):
    with ad.lazy(False) if request.node.get_closest_marker("eager") else contextlib.nullcontext():
        yield
