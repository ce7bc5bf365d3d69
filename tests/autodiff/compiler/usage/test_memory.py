"""Functions that write through `.data`, or that give a tensor other memory."""

import pytest

import autodiff as ad
from autodiff import nn
from tests.autodiff.compiler.twins import as_eager, assert_replayed, batch


def gradient_or_refusal(loss, leaf):
    try:
        return ad.autograd.grad(loss, leaf)
    except ad.GradientError:
        return "refused"


@pytest.mark.parametrize("saves_data", [False, True])
@as_eager
def test_backward_judges_a_replayed_write_to_an_argument_as_an_eager_one(compile, saves_data):
    w = ad.ones(3, requires_grad=True)
    kept, shrink = w.data, compile(lambda *tensors: [x.mul_(0.9).sum() for x in tensors])
    for given in ([w.data], [w.detach()], [kept], [kept[1:]], [kept[1:], kept[::2]], [kept[::2], w.detach()[1:]]):
        for _ in range(6):
            loss = (w * (kept if saves_data else w)).sum()
            yield shrink(*given), gradient_or_refusal(loss, w), w._version, kept._version
        if len(given) == 1:
            assert_replayed(shrink)


@pytest.mark.parametrize("saves_data", [False, True])
@pytest.mark.parametrize("through", ["a new .data", "a kept .data", "the tensor"])
@as_eager
def test_backward_judges_a_replayed_write_to_state_as_an_eager_one(compile, through, saves_data):
    w = ad.ones(3, requires_grad=True)
    kept = w.data

    @compile
    def shrink():
        {"a new .data": w.data, "a kept .data": kept, "the tensor": w.detach()}[through].mul_(0.9).clamp_(0.7, 1)

    for _ in range(6):
        loss = (w * (kept if saves_data else w)).sum()
        shrink()
        yield gradient_or_refusal(loss, w), w._version, kept._version
    assert_replayed(shrink)


@as_eager
def test_a_write_to_a_gradient_that_is_a_saved_data(compile):
    w, p = ad.ones(3, requires_grad=True), ad.ones(3, requires_grad=True)
    p.grad = ad.ones(3).data
    halve = compile(lambda: p.grad.mul_(0.5).sum())
    for _ in range(6):
        loss = (w * p.grad).sum()
        yield halve(), gradient_or_refusal(loss, w)


@as_eager
def test_a_write_outdates_a_view_in_another_dtype(compile):
    bits, w = ad.ones(3, dtype=ad.int32), ad.ones(3, requires_grad=True)
    bump = compile(lambda: bits.add_(1).sum())
    for n in range(8):
        loss = (w * (bits.view(ad.float32) if n > 4 else 1)).sum()
        yield bump(), gradient_or_refusal(loss, w)
    assert_replayed(bump)


@pytest.mark.parametrize("stand_in", [ad.Tensor.clone, ad.Tensor.bfloat16, lambda x: x[:1].clone()])
@as_eager
def test_weights_that_are_swapped_and_put_back(compile, stand_in):
    """Setting `.data` converts or drops a gradient, which the first calls do not have."""
    layer, (x, _) = nn.Linear(3, 2, bias=False), batch()
    average = stand_in(layer.weight.detach())

    @compile
    @ad.no_grad()
    def evaluate(x):
        own, layer.weight.data = layer.weight.data, average
        result = layer(x.to(average.dtype)).float()
        layer.weight.data = own
        return result

    for n in range(8):
        if n > 3:
            layer(x).sum().backward()
        yield evaluate(x), layer.weight.grad


@as_eager
def test_strides_and_sizes_that_are_set_by_hand(compile, device):
    memory, scratch, rows = ad.arange(12.0, device=device), ad.zeros(12, device=device), batch(12, device=device)[0]

    @compile
    def mix(x):
        window = x.new_empty(0).set_(memory, 2, (2, 3)).add_(x[:2])
        return scratch.resize_(x.shape).copy_(x).sum() + window[:, :2] + x[1:].as_strided((2, 2), (1, 2))

    for n in range(8):
        yield mix(rows[n : n + 3 + (n == 4)]), memory, scratch
    assert_replayed(mix)


class Doubled(nn.Parameter):
    def value(self):
        return self * 2


class Tripled(nn.Parameter):
    def value(self):
        return self * 3


@as_eager
def test_a_tensor_that_changes_class(compile):
    w = Doubled(ad.ones(2), requires_grad=False)
    read = compile(lambda: w.value())
    for n in range(8):
        w.__class__ = Tripled if n > 4 else Doubled
        yield read()
    assert_replayed(read)


@pytest.mark.parametrize("is_made_inside", [False, True])
@pytest.mark.parametrize("is_passed", [False, True])
@as_eager
def test_a_table_that_outlives_the_vmap_that_made_it(compile, is_made_inside, is_passed):
    cache, (x, _) = {}, batch()

    def scaled(row):
        if not cache:
            cache["table"] = ad.arange(3.0) * 2
        return row * cache["table"]

    @compile
    def step(x, table):
        before = ad.vmap(scaled)(x)
        table = cache["table"] if table is None else table
        table[1:].add_(1)
        return before + ad.vmap(scaled)(x) + table

    if not is_made_inside:
        ad.vmap(scaled)(x)
    for _ in range(6):
        yield step(x, cache.get("table") if is_passed else None), cache["table"]
        cache["table"].mul_(0.5)


@as_eager
def test_a_complex_number_that_is_made_anew(compile):
    turn = {"by": 1j}
    turned = compile(lambda x: ad.view_as_real(x * turn["by"]) + 0)
    for n in range(8):
        turn["by"] = complex(0, 1 + n // 5)
        yield turned(ad.ones(2))
    assert_replayed(turned)
