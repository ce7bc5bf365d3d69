"""The table is complete, and each row holds on each device."""

import inspect

import pytest
from hypothesis import given

import autodiff as ad
from autodiff.functions import absent
from autodiff.testing import properties, strategies
from autodiff.testing.table import ROWS
from autodiff.testing.table.rows import function_named
from dispatch import primitives
from tests.parity.effort import LONG, is_gpu, seeded

CPU = ad.device("cpu")

# They compute nothing on a device: settings, facts about a tensor, the graph, and ways in from or out to the host.
NOT_OPERATIONS = """
    best_device devices register_backend register_route transfer_matrix get_default_device set_default_device
    get_default_dtype set_default_dtype set_printoptions is_grad_enabled is_inference_mode_enabled
    set_lazy is_lazy lazy_report
    manual_seed seed initial_seed get_rng_state set_rng_state
    is_tensor is_floating_point is_complex numel promote_types result_type can_cast broadcast_shapes
    is_signed is_nonzero is_same_size frombuffer from_numpy from_dlpack to_dlpack
"""
NOT_OPERATION_METHODS = """
    dim ndimension nelement numel size stride storage_offset element_size get_device is_contiguous is_complex
    is_floating_point backward register_hook requires_grad_ retain_grad item tolist numpy cpu cuda pin_memory new
    is_signed is_nonzero is_same_size as_subclass set_ resize_ resize_as_
"""

# Between them these use every primitive. Most have a row of their own name.
SAMPLE = [name for name in primitives.TABLE if name in ROWS] + [
    *("true_divide", "bitwise_left_shift", "bitwise_right_shift", "Tensor.long", "rand", "F.pad", "tril", "cat"),
    *("argmax", "mm", "ones", "F.binary_cross_entropy"),
]
SHARDS = 56 if LONG else 14


def public_operations():
    modules = {"": ad, "linalg.": ad.linalg, "special.": ad.special, "F.": ad.nn.functional, "Tensor.": ad.Tensor}
    for prefix, module in (modules | {"fft.": ad.fft, "signal.windows.": ad.signal.windows}).items():
        for name in getattr(module, "__all__", dir(module)):
            found = getattr(module, name)
            if not name.startswith("_") and name not in absent.NAMES and callable(found) and not inspect.isclass(found):
                yield prefix + name


def test_every_public_operation_has_a_row():
    covered = {name for row in ROWS.values() for name in row.spellings()}
    excused = {*NOT_OPERATIONS.split(), *(f"Tensor.{name}" for name in NOT_OPERATION_METHODS.split())}
    assert sorted(set(public_operations()) - covered - excused) == []
    assert covered & excused == set()
    assert all(callable(function_named(name)) for name in covered)


def test_the_sample_uses_every_primitive():
    with ad.profile() as profile:
        for name in SAMPLE:
            for example in properties.examples_of(ROWS[name], 2):
                example.run(example.tensors, CPU)
    assert set(primitives.TABLE) - {event.name.split()[0] for event in profile.events} == set()


@pytest.mark.parametrize("name", ROWS)
def test_an_operation_on_the_cpu(name):
    def check(example):
        properties.check_values(example, CPU, every_spelling=True)
        if properties.differentiable(example):
            properties.check_finite_differences(example)

    for example in properties.examples_of(ROWS[name], 8):
        check(example)
    seeded(4)(given(strategies.examples(name))(check))()


@pytest.mark.parametrize("shard", range(SHARDS))
def test_operations_under_vmap(device, shard):
    """Those that draw are tested apart, and those that do not compile have shapes that depend on values."""
    everything = LONG or is_gpu(device) or device is CPU
    for row in [ROWS[name] for name in (list(ROWS) if everything else SAMPLE)[shard::SHARDS]]:
        for example in properties.examples_of(row, 40 if LONG else 4 if everything else 1):
            if row.compiles and not row.random:
                properties.check_vmapped(example, device)


def accepted(examples, device):
    """Only the modest GPU may refuse, and only float64."""
    return [x for x in examples if device.type != "modest" or ad.float64 not in (x.dtype, x.result)]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_operations_eagerly(device, shard):
    everything = LONG or is_gpu(device)
    for name in (list(ROWS) if everything else SAMPLE)[shard::SHARDS]:
        examples = properties.examples_of(ROWS[name], 100 if LONG else 4 if everything else 2)
        for example in examples if everything else examples[1:]:
            properties.check_values(example, device)
            if properties.differentiable(example):
                properties.check_gradients(example, device)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_operations_compiled(target, shard):
    everything = LONG or is_gpu(target)
    rows = [ROWS[name] for name in (list(ROWS) if everything else SAMPLE)[shard::SHARDS] if ROWS[name].compiles]
    # Where builds are slow, only the example with special values; the random programs bring gradients.
    chosen = slice(12) if LONG else slice(3) if everything or target is CPU else slice(1, 2)
    examples = accepted([x for row in rows for x in properties.examples_of(row, chosen.stop)[chosen]], target)
    for start in range(0, len(examples), 15):
        properties.check_compiled(examples[start : start + 15], target)
