"""The public convolutions: they read and check the arguments, and `convolution` does the arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from autodiff.base.variants import complex_form
from autodiff.functions.shapes import pad_dims
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import Sizes, per_dim, require_choice, require_images, require_shape
from autodiff.nn.functional.windows import Geometry, convolve, convolve_transposed
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.layout import Shape


def padding_pairs(padding: Sizes | str, kernel: Shape, stride: Shape, dilation: Shape) -> tuple[tuple[int, int], ...]:
    """What goes before and after each dimension, for numbers, `"valid"` or `"same"`."""
    if not isinstance(padding, str):
        return tuple((n, n) for n in per_dim(padding, len(kernel), "padding", least=0))
    require_choice("padding", padding, ("valid", "same"))
    if padding == "same" and max(stride) > 1:
        raise ArgumentError(f"padding='same' needs a stride of 1, not {list(stride)}; give the padding as numbers")
    totals = [gap * (size - 1) if padding == "same" else 0 for size, gap in zip(kernel, dilation)]
    return tuple((total // 2, total - total // 2) for total in totals)


def _check_operands(name: str, rank: int, input: Tensor, weight: Tensor, groups: int, transposed: bool) -> None:
    require_images(name, input, rank)
    if weight.ndim != rank + 2 or groups < 1 or weight.shape[0] % groups or 0 in weight.shape[2:]:
        raise ShapeError(
            f"{name}: the weight must have {rank + 2} dimensions, the first a multiple of groups={groups}; "
            f"got a {weight.layout}"
        )
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    if input.shape[-rank - 1] != channels:
        raise ShapeError(
            f"{name}: a weight {weight.layout} with groups={groups} takes {channels} channels, but the input "
            f"{input.layout} has {input.shape[-rank - 1]}. Channels come before the spatial dimensions"
        )
    if input.dtype is not weight.dtype:
        raise DTypeError(f"{name}: input {input.layout} and weight {weight.layout} need one dtype; use .to(dtype)")


def _run(core: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    rank, batched = len(geometry.kernel), input.ndim == weight.ndim
    core = partial(complex_form, "bilinear map", core) if input.layout.dtype.is_complex else core
    result = core(input if batched else input.unsqueeze(0), weight, geometry)
    if bias is not None:
        require_shape(f"conv{rank}d", "the bias", bias, result.shape[1:2])
        result = result + bias.reshape(-1, *[1] * rank)
    return result if batched else result.select(0, 0)


def _forward(rank: int) -> Callable[..., Tensor]:
    name = f"conv{rank}d"

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """Cross-correlate (batch, in, *image) with a weight (out, in / groups, *kernel)."""
        _check_operands(name, rank, input, weight, groups, transposed=False)
        image, kernel = tuple(input.shape[-rank:]), tuple(weight.shape[2:])
        stride, dilation = per_dim(stride, rank, "stride"), per_dim(dilation, rank, "dilation")
        pairs = padding_pairs(padding, kernel, stride, dilation)
        if any(n + sum(pair) <= gap * (size - 1) for n, pair, size, gap in zip(image, pairs, kernel, dilation)):
            raise ShapeError(
                f"{name}: a kernel {list(kernel)} with dilation {list(dilation)} is larger than the input "
                f"{input.layout} with padding {padding}; pad more, or shrink the image less before this layer"
            )
        return _run(convolve, input, weight, bias, Geometry(image, kernel, stride, pairs, dilation, groups))

    conv.__name__ = conv.__qualname__ = name
    return composite()(checks_settings(conv))


def transposed_sizes(sizes: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Shape:
    """The smallest image that a convolution turns into `sizes`."""
    settings = zip(sizes, kernel, stride, padding, dilation)
    return tuple((n - 1) * step - 2 * pad + gap * (size - 1) + 1 for n, size, step, pad, gap in settings)


def _transposed(rank: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{rank}d"

    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """The adjoint of a convolution, with a weight (in, out / groups, *kernel)."""
        _check_operands(name, rank, input, weight, groups, transposed=True)
        kernel, stride = tuple(weight.shape[2:]), per_dim(stride, rank, "stride")
        padding, dilation = per_dim(padding, rank, "padding", least=0), per_dim(dilation, rank, "dilation")
        extra = per_dim(output_padding, rank, "output_padding", least=0)
        if any(n >= max(step, gap) for n, step, gap in zip(extra, stride, dilation)):
            raise ArgumentError(f"{name}: output_padding {list(extra)} must be less than the stride or the dilation")
        smallest = transposed_sizes(input.shape[-rank:], kernel, stride, padding, dilation)
        image = tuple(n + more for n, more in zip(smallest, extra))
        if min(image) < 1:
            raise ShapeError(f"{name}: padding {list(padding)} leaves nothing of the output for a {input.layout}")
        geometry = Geometry(image, kernel, stride, tuple(zip(padding, padding)), dilation, groups)
        # A whole stride of output padding is room for one more window, whose feature is zero.
        unseen = ((0, 0, 0),) * (input.ndim - rank) + tuple((0, n // step, 0) for n, step in zip(extra, stride))
        return _run(convolve_transposed, pad_dims(input, unseen), weight, bias, geometry)

    conv_transpose.__name__ = conv_transpose.__qualname__ = name
    return composite()(checks_settings(conv_transpose))


conv1d, conv2d, conv3d = map(_forward, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
