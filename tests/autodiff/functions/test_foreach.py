"""Operations on lists of tensors. `tests/torch_parity/test_foreach.py` compares every form with PyTorch's."""

import pytest

import autodiff as ad


def test_a_moving_average_of_weights(device, in_mode):
    net, twin = (ad.nn.Linear(2, 1, device=device) for _ in range(2))
    with ad.no_grad():
        ad._foreach_zero_(list(twin.parameters()))
        ad._foreach_copy_(list(net.parameters()), [ad.tensor([[4.0, 8.0]]), ad.tensor([16.0])])

    @in_mode
    def blend():
        ad._foreach_lerp_(list(twin.state_dict().values()), list(net.state_dict().values()), 0.5)

    for _ in range(3):
        blend()
    assert [x.tolist() for x in twin.parameters()] == [[[3.5, 7]], [14]]


def test_a_compiled_update_is_replayed():
    weights, steps = [ad.ones(2), ad.ones(3)], [ad.ones(2), ad.ones(3)]
    update = ad.compile(lambda: (ad._foreach_add_(weights, steps, alpha=-2), None)[1])
    for _ in range(3):
        update()
    assert [x.tolist() for x in weights] == [[-5] * 2, [-5] * 3]
    assert "2 replayed" in update.explain()


@pytest.mark.parametrize(
    ("operand", "error", "message"),
    [
        ([1.0], ad.ArgumentError, "one length, not 2 and 1"),
        ([ad.ones(2)] * 3, ad.ArgumentError, "one length, not 2 and 3"),
        (ad.ones(2), ad.ShapeError, "must be 0-d"),
    ],
)
def test_operands_that_do_not_match_change_nothing(operand, error, message):
    tensors = [ad.ones(2), ad.ones(2)]
    with pytest.raises(error, match=message):
        ad._foreach_add_(tensors, operand)
    assert [x.tolist() for x in tensors] == [[1, 1], [1, 1]]


def test_the_first_argument_must_be_a_list_of_tensors():
    with pytest.raises(ad.ArgumentError, match="at least one tensor"):
        ad._foreach_neg([])
    for wrong in (ad.ones(2, 2), [ad.ones(2), None]):
        with pytest.raises(ad.DTypeError, match="list or a tuple of tensors"):
            ad._foreach_mul_(wrong, 2)
