import threading
import weakref

import pytest

import autodiff as ad
from tests.autodiff.autograd.helpers import close, doubles, leaf, traced_memory

grad = ad.autograd.grad


def test_shared_values_and_broadcasts_sum_their_shares(device):
    x, b = leaf([[1, 2], [3, 4]], device), leaf([10, 20], device)
    y = x * b
    (y * y + y).sum().backward()
    close(x.grad, [[210, 1620], [610, 3220]])
    close(b.grad, [204, 806])


def test_a_gradient_returns_to_its_leafs_device_and_dtype(device, other_device):
    x = leaf([1, 2], device)
    (x.to(other_device, ad.float16) * 3).sum().backward()
    assert (x.grad.device, x.grad.dtype) == (device, ad.float32)
    close(x.grad, [3, 3])


def test_higher_derivatives():
    x = leaf(2.0)
    y = x**4
    for expected in (32, 48, 48, 24):
        (y,) = grad(y, x, create_graph=True)
        close(y, expected)
    assert x.grad is None


def test_a_power_has_its_third_derivatives_at_an_exponent_of_one():
    def slopes(a, b):
        return grad((a**b).sum(), (a, b), create_graph=True)

    assert ad.autograd.gradgradcheck(slopes, (doubles(2), ad.ones(2, dtype=ad.float64, requires_grad=True)))


def test_a_power_has_its_mixed_derivative_at_an_exponent_of_zero():
    assert ad.autograd.gradgradcheck(ad.pow, (doubles(2), ad.zeros(2, dtype=ad.float64, requires_grad=True)))


def test_backward_with_create_graph_leaves_a_tracked_grad():
    x = leaf(3.0)
    for _ in range(2):
        (x**3).backward(create_graph=True)
    close(grad(x.grad, x)[0], 36)


def test_second_backward_names_the_operation_unless_the_graph_was_retained():
    x = leaf([0, 0])
    y = x.exp().sum()
    y.backward(retain_graph=True)
    y.backward()
    close(x.grad, [2, 2])
    with pytest.raises(ad.GradientError, match="through exp a second time"):
        y.backward()


def test_inputs_limits_which_grads_are_filled():
    x, w = leaf(2.0), leaf(5.0)
    middle = x * w
    (middle * middle).backward(inputs=[x, middle])
    assert w.grad is None
    close(x.grad, 100)
    close(middle.grad, 20)


def test_grad_runs_only_the_nodes_that_lead_to_its_inputs():
    x, w = leaf(2.0), leaf(0.0)
    other = w.exp()
    other.register_hook(lambda g: pytest.fail("this branch is not needed"))
    close(grad([x * other, other], x)[0], 1)


def test_unused_inputs():
    x, unused = leaf(1.0), leaf([1, 1])
    with pytest.raises(ad.GradientError, match="input 1"):
        grad(x * 2, [x, unused])
    assert grad(x * 2, [x, unused], allow_unused=True)[1] is None
    close(grad(x * 2, [x, unused], materialize_grads=True)[1], [0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: (x * 2).backward(), "needs a scalar"),
        (lambda x: (x * 2).backward(ad.ones(3)), r"float32\[3\] for an output float32\[2\]"),
        (lambda x: (x * 2).backward(1.0), "must be a tensor or None"),
        (lambda x: x.detach().sum().backward(), "does not require grad"),
        (lambda x: x.sum().backward(inputs=[]), "cannot be empty"),
        (lambda x: grad(x.sum(), []), "cannot be empty"),
        (lambda x: grad(x.sum(), [3]), "must be a tensor"),
        (lambda x: grad(x.sum(), x, [None, None]), "2 gradients for 1 outputs"),
        (lambda x: grad(x, x, is_grads_batched=True), "is_grads_batched"),
        (lambda x: (x * 2).requires_grad_(False), "only a leaf"),
        (lambda x: ad.arange(2).requires_grad_(), "only floating"),
        (lambda x: x.requires_grad_(checkpointing="all"), "'balanced'"),
    ],
)
def test_misuse_is_a_clear_error(call, message):
    with pytest.raises(ad.AutodiffError, match=message):
        call(leaf([1, 2]))


def test_no_grad_shares_memory_with_another_or_with_anything_the_user_holds():
    a, b, c, d = (leaf([1, 2]) for _ in range(4))
    seed, seen = ad.ones(2), []
    ((a + b) * 2).backward(seed)
    (c + 1).backward(seed)
    hooked = d + 1
    hooked.register_hook(seen.append)
    (hooked * 2).backward(seed)
    for x in (a, c, d):
        x.grad.zero_()
    close(b.grad, [2, 2])
    close(seed, [1, 1])
    close(seen[0], [2, 2])


def test_grad_is_row_major_and_owns_no_more_than_itself():
    a, b, c = leaf([[1, 2], [3, 4]]), leaf([1, 2]), leaf([1, 2])
    ((a.mT * 2).sum() + (ad.cat([b, b.detach()]) * 2).sum() + c.sum()).backward()
    for x in (a, b, c):
        assert x.grad.layout.contiguous and x.grad.storage.layout.size == x.numel()


def test_overlapping_and_strided_slices():
    def pieces(x):
        return (x[1:] * x[:-1]).sum() + (x[::2, 1] ** 2).sum() + x[3].exp().sum() + x[:0].sum() + x[:, 1:].prod()

    assert ad.autograd.gradcheck(pieces, doubles(5, 3))
    assert ad.autograd.gradgradcheck(pieces, doubles(5, 3))


@pytest.mark.parametrize("step", [lambda y: y * 1.0, lambda y: y.narrow(0, 0, 1)], ids=["operations", "views"])
def test_a_long_chain_runs_backward_and_is_freed_without_recursion(step):
    def work():
        x = leaf([1])
        y = step(x)
        first = weakref.ref(y.grad_fn)
        for _ in range(100_000):
            y = step(y)
        y.backward()
        del y
        results.extend([x.grad.item(), first()])

    results = []
    before = threading.stack_size(1 << 20)  # far too little for one C frame a node
    try:
        (thread := threading.Thread(target=work)).start()
    finally:
        threading.stack_size(before)
    thread.join()
    assert results == [1, None]


@pytest.mark.eager
@pytest.mark.parametrize("checkpointing", ["none", "balanced"])
@pytest.mark.parametrize("run_backward", [False, True])
def test_memory_is_flat_without_the_cycle_collector(checkpointing, run_backward):
    def step():
        x = ad.ones(100, 500).requires_grad_(checkpointing=checkpointing)
        y = (x * 2).exp()
        y.retain_grad()
        y.register_hook(lambda g: g)
        z = (y + 1).relu() * y
        row = z[0]
        row.mul_(z[1].clone())
        z[2] = row
        (slope,) = grad(z.sum(), x, create_graph=True)
        if run_backward:
            slope.sum().backward()

    step()
    with traced_memory() as memory:
        for _ in range(3):
            step()
        assert memory()[0] < 100 * 500 * 4


def test_backward_frees_saved_values_while_the_loss_lives():
    x = leaf([1, 2])
    middle = x.exp()
    storage, loss = weakref.ref(middle.storage), middle.sum()
    del middle
    assert storage() is not None
    loss.backward()
    assert storage() is None


def test_threads_accumulate_into_one_leaf():
    x = ad.zeros(50_000, requires_grad=True)

    def work():
        for _ in range(50):
            (x * 1.0).sum().backward()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    close(x.grad, ad.full((50_000,), 200.0))


def test_atan2_has_a_zero_gradient_at_the_origin():
    a, b = leaf([0, 3]), leaf([0, 4])
    ad.atan2(a, b).sum().backward()
    close(a.grad, [0, 4 / 25])
    close(b.grad, [0, -3 / 25])
