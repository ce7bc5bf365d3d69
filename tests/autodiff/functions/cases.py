"""Small inputs on which tensor libraries have gone wrong, each with the report that suggested it.

A case takes a module with PyTorch's spelling and a device, and returns tensors.
The right values are in cases.json.
"""

import copy

import numpy as np

CASES = {}


def case(report):
    return lambda function: CASES.setdefault(function.__name__, function)


@case("https://github.com/pytorch/pytorch/issues/23395")
def where_selects_not_multiplies(T, dev):
    a = T.tensor(np.array([2.0, np.nan, np.inf], np.float32), device=dev, requires_grad=True)
    b = T.tensor(np.array([-np.inf, 5.0, 7.0], np.float32), device=dev, requires_grad=True)
    out = T.where(T.tensor(np.array([True, False, False]), device=dev), a, b)
    (out * out).sum().backward()
    return out, a.grad, b.grad


@case("https://github.com/pytorch/pytorch/issues/27134")
def pow_exponent_grad_at_zero_base(T, dev):
    a = T.tensor(np.array([0, 0, 3], np.float32), device=dev, requires_grad=True)
    b = T.tensor(np.array([2.5, 1, 2], np.float32), device=dev, requires_grad=True)
    out = a**b
    out.sum().backward()
    return out, a.grad, b.grad


@case("https://github.com/pytorch/pytorch/issues/27134")
def polynomial_at_zero_and_negative(T, dev):
    x = T.tensor(np.array([0, -2, 1.5], np.float32), device=dev, requires_grad=True)
    out = 4 * x**0 + 3 * x**1 + 2 * x**2 + x**3.0
    out.sum().backward()
    return out, x.grad


@case("https://github.com/jax-ml/jax/issues/4177")
def squared_norm_of_zero_row(T, dev):
    x = T.tensor(np.array([[0, 0, 0], [2, -3, 6]], np.float32), device=dev, requires_grad=True)
    out = x.norm(2, 1) ** 2
    out.sum().backward()
    return out, x.grad


@case("https://github.com/pytorch/pytorch/issues/2421")
def norm_and_abs_at_kink(T, dev):
    x = T.tensor(np.array([[0, 0], [-5, 12]], np.float32), device=dev, requires_grad=True)
    out = x.norm(2, 1) + x.abs().sum(1)
    out.sum().backward()
    return out, x.grad


@case("https://github.com/pytorch/pytorch/issues/4320")
def std_of_constant_row(T, dev):
    x = T.tensor(np.array([[6, 6, 6], [1, 3, 5]], np.float32), device=dev, requires_grad=True)
    out = x.std(1)
    out.sum().backward()
    return out, x.grad


@case("https://github.com/HIPS/autograd/pull/141")
def max_over_copies_of_one_value(T, dev):
    # Each term equals x, so the slope is 3 under any valid tie rule.
    x = T.tensor(np.array([-1.5, 0, 2], np.float32), device=dev, requires_grad=True)
    out = T.stack([x, x - 1, x, x], 1).amax(1) + T.maximum(x, x) + T.minimum(x, x)
    out.sum().backward()
    return out, x.grad


@case("https://github.com/HIPS/autograd/pull/141")
def amax_tie_split(T, dev):
    x = T.tensor(np.array([[8, 1, 8, 8], [2, 5, 5, 0]], np.float32), device=dev, requires_grad=True)
    out = x.amax(1)
    (out * 6).sum().backward()
    return out, x.grad


@case("https://github.com/tracel-ai/burn/issues/181")
def broadcast_both_operands_and_scalar(T, dev):
    a = T.tensor(np.array([[[1, 2]], [[3, 4]]], np.float32), device=dev, requires_grad=True)
    b = T.tensor(np.array([[1], [10], [100]], np.float32), device=dev, requires_grad=True)
    s = T.tensor(np.array(2, np.float32), device=dev, requires_grad=True)
    out = (a * b + s).sum()
    out.backward()
    return out, a.grad, b.grad, s.grad


@case("https://github.com/pytorch/pytorch/issues/2298")
def bce_logits_at_zero_and_saturated(T, dev):
    x = T.tensor(np.array([0, 0, 0, 150, -150], np.float32), device=dev, requires_grad=True)
    y = T.tensor(np.array([0, 1, 0.25, 0, 1], np.float32), device=dev)
    out = T.nn.functional.binary_cross_entropy_with_logits(x, y)
    out.backward()
    return out, x.grad


@case("https://github.com/pytorch/pytorch/issues/1631")
def gather_repeated_index_grad(T, dev):
    x = T.tensor(np.array([[1, 2, 3], [4, 5, 6]], np.float32), device=dev, requires_grad=True)
    out = x.gather(1, T.tensor(np.array([[2, 2, 0, 2], [1, 1, 1, 1]], np.int64), device=dev))
    (out * T.tensor(np.array([1, 10, 100, 1000], np.float32), device=dev)).sum().backward()
    return out, x.grad


@case("https://github.com/pytorch/pytorch/issues/1631")
def embedding_hot_row_many_hits(T, dev):
    # Enough hits on one row to span several work groups.
    w = T.tensor(np.array([[1, 2], [3, 4], [5, 6]], np.float32), device=dev, requires_grad=True)
    ids = T.tensor(np.array([2] * 3000 + [0] * 7, np.int64), device=dev)
    out = T.nn.functional.embedding(ids, w).sum(0)
    out.sum().backward()
    return out, w.grad


@case("https://github.com/tracel-ai/burn/issues/4063")
def scatter_add_narrower_than_target(T, dev):
    base = T.tensor(np.ones((2, 4), np.float32), device=dev, requires_grad=True)
    src = T.tensor(np.array([[1, 2], [3, 4]], np.float32), device=dev, requires_grad=True)
    out = base.scatter_add(1, T.tensor(np.array([[3, 3], [0, 2]], np.int64), device=dev), src)
    (out * out).sum().backward()
    return out, base.grad, src.grad


@case("https://github.com/pytorch/pytorch/issues/126097")
def assign_from_own_transpose(T, dev):
    x = T.tensor(np.array([[1, 2, 3], [4, 5, 6], [7, 8, 9]], np.float32), device=dev)
    x[1:, 1:] = x[1:, 1:].transpose(0, 1)
    return (x,)


@case("https://github.com/tinygrad/tinygrad/pull/17822")
def logsumexp_infinite_rows(T, dev):
    n = -np.inf
    x = T.tensor(np.array([[n, n, n], [n, 3, n], [500, 500, n], [np.inf, 0, 1]], np.float32), device=dev)
    return (x.logsumexp(1),)


@case("https://github.com/tracel-ai/burn/issues/5373")
def saturating_activations(T, dev):
    F = T.nn.functional
    x = T.tensor(np.tile(np.array([-300, 300], np.float32), (5, 1)), device=dev, requires_grad=True)
    out = T.stack([T.tanh(x[0]), T.sigmoid(x[1]), F.gelu(x[2]), F.silu(x[3]), F.elu(x[4])])
    out.sum().backward()
    return out, x.grad


@case("https://github.com/pytorch/pytorch/issues/38716")
def float32_mean_down_long_axis(T, dev):
    x = T.tensor(np.tile(np.array([0.1, 0.7], np.float32), (1 << 19, 1)), device=dev)
    return (x.mean(0),)


@case("https://github.com/pytorch/pytorch/pull/186281")
def times_zero_keeps_nan(T, dev):
    x = T.tensor(np.array([2, np.inf, np.nan, 0], np.float32), device=dev)
    return x * 0 + 1, x - x, x / x, x == x


@case("https://github.com/cupy/cupy/issues/9005")
def nonfinite_scalar_constants(T, dev):
    x = T.tensor(np.array([[1, -2], [-3, 4]], np.float32), device=dev)
    first = T.tensor(np.array([True, False]), device=dev)
    return (x * 2).masked_fill(first[:, None], float("inf")), (x + 1).masked_fill(x < 0, float("nan"))


@case("https://github.com/pytorch/pytorch/issues/185337")
def half_round_trip_is_kept(T, dev):
    x = T.tensor(np.array([2049, 2051, 4099, 70000], np.float32), device=dev)
    return (x.to(T.float16).to(T.float32) - x,)


@case("https://github.com/ml-explore/mlx/issues/2015")
def in_range_casts(T, dev):
    # Defined casts only. NaN, inf and out-of-range float to int have no right answer.
    x = T.tensor(np.array([-2.9, -0.4, 0, 0.4, 2.9, 256], np.float32), device=dev)
    return x.to(T.int32), x.to(T.bool), x.to(T.int64).to(T.float32) * 2, x.to(T.int32).to(T.uint8)


@case("https://github.com/pytorch/pytorch/issues/190052")
def big_integers_never_pass_through_float(T, dev):
    x = T.tensor(np.array([-(2**55) - 3, 2**55 + 1, 2**55 + 2], np.int64), device=dev)
    return x.abs(), x.amax(0), x.argmax(0), x.sum(), x // 3, x + 1


@case("https://github.com/pytorch/pytorch/issues/190052")
def small_integer_sums_widen(T, dev):
    b = T.tensor(np.ones(700, np.bool_), device=dev)
    u = T.tensor(np.full(5, 200, np.uint8), device=dev)
    i = T.tensor(np.full(3, 2**30 + 1, np.int32), device=dev)
    return b.sum(), u.sum(), i.sum()


@case("https://github.com/ml-explore/mlx/issues/3338")
def one_expression_many_input_dtypes(T, dev):
    # Same ops and shapes each time: the kernel cache key must include the input dtype.
    kinds = (np.uint8, np.int32, np.int64, np.float16, np.float64)
    xs = [T.tensor(np.array([3, 70, 121], k), device=dev) for k in kinds]
    return tuple(x.to(T.int32).to(T.float32) * 0.5 + 1 for x in xs)


@case("https://github.com/cupy/cupy/issues/9400")
def scalars_do_not_widen(T, dev):
    f = T.tensor(np.array([1, 3], np.float32), device=dev)
    h = T.tensor(np.array([1, 3], np.float16), device=dev)
    i = T.tensor(np.array([1, 3], np.int64), device=dev)
    return f * np.float64(1.5), h * 1.5, i * 1.5, i / 2, i + f, i * 2


@case("https://github.com/ml-explore/mlx/pull/4108")
def integer_floor_div_and_mod_signs(T, dev):
    a = T.tensor(np.array([11, -11, 11, -11, -12, 0], np.int32), device=dev)
    b = T.tensor(np.array([4, 4, -4, -4, 4, -4], np.int32), device=dev)
    return a // b, a % b, a // 4, a % 4


@case("https://github.com/ml-explore/mlx/pull/4108")
def float_floor_div_and_mod_signs(T, dev):
    # Last pair: float32 0.1 is slightly more than a tenth, so the quotient is 9, not floor(a / b).
    a = T.tensor(np.array([5.5, -5.5, 5.5, -5.5, 1], np.float32), device=dev)
    b = T.tensor(np.array([2, 2, -2, -2, 0.1], np.float32), device=dev)
    return a // b, a % b


@case("https://github.com/pytorch/pytorch/issues/130295")
def nan_wins_max_and_argmax(T, dev):
    n = np.nan
    x = T.tensor(np.array([[n, 4, 2], [4, n, n], [4, 2, n], [2, 9, 4]], np.float32), device=dev)
    return x.amax(1), x.amin(1), x.argmax(1), x.argmin(1)


@case("https://github.com/tracel-ai/burn/pull/5658")
def nan_survives_relu_clamp_maximum(T, dev):
    x = T.tensor(np.array([-4, np.nan, 4], np.float32), device=dev)
    z = T.zeros_like(x)
    return T.relu(x), x.clamp(-1, 1), T.maximum(x, z), T.minimum(z, x)


@case("https://github.com/pytorch/pytorch/issues/17738")
def argmax_first_tie_across_blocks(T, dev):
    a = np.zeros((3, 5000), np.float32)
    a[0, [1023, 1024, 4999]] = 2
    a[2] = -np.inf
    x = T.tensor(a, device=dev)
    return x.argmax(1), (-x).argmin(1), x.argmax()


@case("https://github.com/ml-explore/mlx/issues/2665")
def argsort_puts_nan_last(T, dev):
    x = T.tensor(np.array([7, np.inf, np.nan, -np.inf, -2], np.float32), device=dev)
    return (x.argsort(0),)


@case("https://github.com/cupy/cupy/issues/2276")
def round_halves_to_even(T, dev):
    x = T.tensor(np.array([-4.5, -3.5, 0.5, 5.5, 6.5, 0.49999997, 8388609], np.float32), device=dev)
    return (x.round().to(T.int64),)


@case("https://github.com/pytorch/pytorch/issues/194344")
def move_and_cast_offset_view(T, dev):
    x = T.tensor(np.arange(12, dtype=np.float16).reshape(3, 4), device=dev)
    host = T.tensor(np.arange(6, dtype=np.float32), device="cpu")
    return x[2].to("cpu", T.float32), x[1:, 1::2].to("cpu"), host[4].to(dev) * x[1].to(T.float32)


@case("https://github.com/tracel-ai/burn/issues/5122")
def mlp_with_single_output_column(T, dev):
    F = T.nn.functional
    x = T.tensor(np.sin(np.arange(28, dtype=np.float32)).reshape(7, 4), device=dev)
    w1 = T.tensor(np.cos(np.arange(12, dtype=np.float32)).reshape(3, 4), device=dev)
    w2 = T.tensor(np.array([[0.5, -0.25, 0.75]], np.float32), device=dev)
    b2 = T.tensor(np.array([0.125], np.float32), device=dev)
    return (T.tanh(F.linear(T.relu(F.linear(x, w1)), w2, b2)),)


@case("https://github.com/pytorch/pytorch/issues/137406")
def linear_on_empty_batch(T, dev):
    x = T.tensor(np.zeros((0, 3), np.float32), device=dev)
    w = T.tensor(np.ones((2, 3), np.float32), device=dev, requires_grad=True)
    b = T.tensor(np.ones(2, np.float32), device=dev, requires_grad=True)
    out = T.nn.functional.linear(x, w, b)
    out.sum().backward()
    return out, w.grad, b.grad


@case("https://github.com/pytorch/pytorch/issues/175902")
def reductions_of_nothing(T, dev):
    x = T.tensor(np.zeros((2, 0), np.float32), device=dev)
    return x.sum(1), x.prod(1), x.mean(1), (x > 0).all(), (x > 0).any(), x.amax(0)


@case("https://github.com/pytorch/pytorch/issues/81180")
def mask_selects_nothing(T, dev):
    x = T.tensor(np.array([1, 2, 3], np.float32), device=dev, requires_grad=True)
    picked = x[x > 50]
    out = picked.exp().sum()
    out.backward()
    return picked, out, x.grad


@case("https://github.com/tracel-ai/burn/pull/4697")
def attention_row_with_no_keys(T, dev):
    q = T.tensor(np.zeros((1, 1, 2, 1), np.float32), device=dev, requires_grad=True)
    k = T.tensor(np.array([1, 3], np.float32).reshape(1, 1, 2, 1), device=dev, requires_grad=True)
    v = T.tensor(np.array([10, 20], np.float32).reshape(1, 1, 2, 1), device=dev, requires_grad=True)
    keep = T.tensor(np.array([[True, True], [False, False]]), device=dev)
    out = T.nn.functional.scaled_dot_product_attention(q, k, v, keep)
    out.sum().backward()
    return out, q.grad, k.grad, v.grad


@case("https://github.com/huggingface/candle/issues/1212")
def strided_conv_leaves_edge_unused(T, dev):
    x = T.tensor(np.arange(30, dtype=np.float32).reshape(1, 1, 5, 6), device=dev, requires_grad=True)
    w = T.tensor(np.array([[[[1, -2, 3], [4, 5, -6]]]], np.float32), device=dev, requires_grad=True)
    out = T.nn.functional.conv2d(x, w, None, 2)
    (out * T.tensor(np.array([[1, 2], [3, 4]], np.float32), device=dev)).sum().backward()
    return out, x.grad, w.grad


@case("https://github.com/tracel-ai/burn/issues/5604")
def avg_pool_overhanging_window(T, dev):
    x = T.tensor(np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3), device=dev, requires_grad=True)
    out = T.nn.functional.avg_pool2d(x, 2, 2, 0, ceil_mode=True)
    out.sum().backward()
    return out, x.grad


@case("https://github.com/pytorch/pytorch/issues/41294")
def max_pool_negative_input_with_padding(T, dev):
    x = T.tensor(np.array([[[[-9, -2, -7, -8], [-6, -5, -4, -3]]]], np.float32), device=dev, requires_grad=True)
    out = T.nn.functional.max_pool2d(x, 3, 1, 1)
    out.sum().backward()
    return out, x.grad


@case("https://github.com/pytorch/pytorch/issues/31829")
def cross_entropy_with_banned_class(T, dev):
    # one_hot * log_softmax would give 0 * -inf here.
    x = T.tensor(np.array([[2, -np.inf, 2]], np.float32), device=dev, requires_grad=True)
    out = T.nn.functional.cross_entropy(x, T.tensor(np.array([2], np.int64), device=dev))
    out.backward()
    return out, x.grad


@case("https://github.com/ml-explore/mlx/pull/3817")
def batch_norm_running_stats(T, dev):
    bn = T.nn.BatchNorm1d(1).to(dev)
    x = T.tensor(np.array([[2], [8]], np.float32), device=dev)
    train_out = bn(x)
    bn.eval()
    return train_out, bn(x), bn.running_mean, bn.running_var


@case("https://github.com/pytorch/pytorch/issues/118115")
def adam_updates_transposed_parameter(T, dev):
    start = T.tensor(np.array([[1, -2], [3, -4], [5, -6]], np.float32), device=dev)
    p = T.nn.Parameter(start.transpose(0, 1))
    opt = T.optim.Adam([p], lr=0.25)
    for _step in range(3):
        opt.zero_grad()
        (p * p).sum().backward()
        opt.step()
    return (p,)


@case("https://github.com/tracel-ai/burn/issues/5130")
def resume_on_fresh_objects_from_cpu(T, dev):
    def run(p, opt, steps):
        for _step in range(steps):
            opt.zero_grad()
            (p * p).sum().backward()
            opt.step()

    p = T.tensor(np.array([1, -4], np.float32), device="cpu", requires_grad=True)
    first = T.optim.Adam([p], lr=0.5)
    run(p, first, 3)
    q = p.detach().clone().to(dev).requires_grad_(True)
    second = T.optim.Adam([q], lr=0.001)  # the saved lr must win
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    run(q, second, 2)
    return (q,)


@case("https://github.com/pytorch/pytorch/issues/196083")
def loaded_optimizer_state_is_not_shared(T, dev):
    p = T.tensor(np.zeros(1, np.float32), device=dev, requires_grad=True)
    q = T.tensor(np.zeros(1, np.float32), device=dev, requires_grad=True)
    a, b = T.optim.SGD([p], lr=1.0, momentum=0.5), T.optim.SGD([q], lr=1.0, momentum=0.5)
    p.sum().backward()
    a.step()
    b.load_state_dict(a.state_dict())
    (q * 100).sum().backward()
    b.step()
    a.step()  # p.grad is still 1; b's step must not have touched a's momentum
    return p, q


@case("https://github.com/tracel-ai/burn/issues/1890")
def module_trains_after_move(T, dev):
    net = T.nn.Linear(2, 1)
    net.load_state_dict(
        {"weight": T.tensor(np.array([[1, -1]], np.float32)), "bias": T.tensor(np.zeros(1, np.float32))}
    )
    net = net.to(dev)
    opt = T.optim.SGD(net.parameters(), lr=0.5)
    net(T.tensor(np.array([[4, 6]], np.float32), device=dev)).sum().backward()
    opt.step()
    return net.weight, net.bias


@case("https://github.com/tracel-ai/burn/pull/5624")
def grad_returns_across_devices(T, dev):
    x = T.tensor(np.array([2, -3], np.float32), device="cpu", requires_grad=True)
    out = (x.to(dev) ** 2).to("cpu") * x + x.to(dev).to("cpu")
    out.sum().backward()
    return out, x.grad


@case("https://github.com/tinygrad/tinygrad/issues/8457")
def diamonds_are_visited_once(T, dev):
    # 2**60 paths: a walk or a code generator that does not share nodes never finishes.
    x = T.tensor(np.array([3.0], np.float32), device=dev, requires_grad=True)
    out = x
    for _step in range(60):
        out = out * 0.25 + out * 0.75
    out.sum().backward()
    return out, x.grad


@case("https://github.com/jax-ml/jax/issues/13992")
def python_scalar_is_not_baked_in(T, dev):
    # 1 == 1.0 and 0.0 == -0.0 in Python, so each pair collides in a cache keyed on values.
    f = T.tensor(np.array([2.0], np.float32), device=dev)
    i = T.tensor(np.array([2], np.int64), device=dev)
    return (*(1 / (f * c) for c in (2.0, 4.0, 0.0, -0.0)), i * 1, i * 1.0)


@case("https://github.com/tracel-ai/burn/issues/1942")
def mixed_second_derivative(T, dev):
    x = T.tensor(np.array([0, 2], np.float32), device=dev, requires_grad=True)
    y = T.tensor(np.array([5, -1], np.float32), device=dev, requires_grad=True)
    (gx,) = T.autograd.grad((x**3 * y + x * y * y).sum(), [x], create_graph=True)
    gxx, gxy = T.autograd.grad(gx.sum(), [x, y])
    return gx, gxx, gxy
