"""Complex numbers and Fourier transforms. Operands and results are real, with pairs standing for complex numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import autodiff as ad
from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.rows import FLOATS, Accuracy, rows_of
from autodiff.testing.table.solvers import matrices

row = rows_of(FLOATS[:2], Accuracy.SUMMED, special=False)


def as_pairs(z: Any) -> Any:
    if isinstance(z, ad.Tensor):
        return ad.view_as_real(z) if z.is_complex() else z
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z


def from_pairs(x: Any) -> Any:
    return ad.complex(x[..., 0], x[..., 1]) if isinstance(x, ad.Tensor) else x[..., 0] + 1j * x[..., 1]


def on_reals(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    return as_pairs(function(*args, **keywords))


def on_pairs(function: Callable[..., Any], x: Any, *args: Any, **keywords: Any) -> Any:
    return on_reals(function, from_pairs(x), *args, **keywords)


def alike(call: Callable[..., Any], reference: Callable[..., Any]) -> dict[str, Any]:
    """The function and its reference are called in the same way."""
    return {"call": call, "reference": lambda *args, **keywords: call(reference, *args, **keywords)}


def parts(d: Draw) -> list[Any]:
    return [x := d.x(), d.beside(x)]


def pairs(d: Draw) -> list[Any]:
    return [d.tensor(*d.shape(most=3), 2)]


row("complex", parts, **alike(on_reals, lambda x, y: np.asarray(x + 1j * y)))
row("polar", parts, **alike(on_reals, lambda size, angle: np.asarray(size * np.exp(1j * angle))))
row("view_as_real", pairs, np.copy, call=on_pairs)
row("view_as_complex", pairs, np.copy, call=lambda function, x: on_reals(function, x.clone()))
row("imag", pairs, **alike(on_pairs, np.imag))
for _name, _dtype in (("cfloat", FLOATS[0]), ("cdouble", FLOATS[1])):
    row(f"Tensor.{_name}", lambda d: [d.x()], dtypes=(_dtype,), **alike(on_reals, lambda x: x.astype(complex)))


def signals(rank: int, is_complex: bool) -> Callable[[Draw], list[Any]]:
    def draw(d: Draw) -> list[Any]:
        x = d.tensor(*d.pick((), (2,), (0,)), *(d.size(2) for _ in range(rank)), *[2] * is_complex)
        lengths, dims = [d.size(1) for _ in range(rank)], list(range(-rank, 0))
        return [x, *((lengths[0], -1) if rank == 1 else (lengths, dims)), d.pick("backward", "forward", "ortho")]

    return draw


_OPPOSITE: dict[str, Any] = {"backward": "forward", "forward": "backward", "ortho": "ortho"}
_HERMITIAN = {
    "hfft": lambda z, s, dims, norm: np.fft.irfftn(z.conj(), s, dims, _OPPOSITE[norm]),
    "ihfft": lambda x, s, dims, norm: np.fft.rfftn(x, s, dims, _OPPOSITE[norm]).conj(),
}  # NumPy has these only in one dimension

for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    for _suffix, _rank in (("", 1), ("2", 2), ("n", 3)):
        _is_complex, _reference = _kind not in ("rfft", "ihfft"), getattr(np.fft, _kind + _suffix, None)
        _how = alike(on_pairs if _is_complex else on_reals, _reference or _HERMITIAN[_kind])
        row(f"fft.{_kind}{_suffix}", signals(_rank, _is_complex), **_how)

row("fft.fftshift", lambda d: [d.x(1)], np.fft.fftshift)
row("fft.ifftshift", lambda d: [d.x(1)], np.fft.ifftshift)
for _name in ("fftfreq", "rfftfreq"):
    row(
        f"fft.{_name}",
        lambda d: [d.size(1), d.pick(1.0, 0.3), d.options()],
        lambda n, spacing, dtype, name=_name: getattr(np.fft, name)(n, spacing),
    )


def short_time(x: Any, size: int, hop: int, **settings: Any) -> Any:
    return np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, size, -1)[..., ::hop, :]).mT


def overlapped(z: Any, size: int, hop: int, **settings: Any) -> Any:
    frames = np.fft.irfft(z.mT, size)
    total, count = np.zeros((2, *z.shape[:-2], size + hop * (z.shape[-1] - 1)))
    for n in range(z.shape[-1]):
        total[..., n * hop : n * hop + size] += frames[..., n, :]
        count[..., n * hop : n * hop + size] += 1
    return total / count


row(
    "stft",
    lambda d: [d.tensor(*d.pick((), (2,)), 12), d.size(1), d.size(1), {"center": False, "return_complex": True}],
    **alike(on_reals, short_time),
)
row(
    "istft",
    lambda d: [d.tensor(*d.pick((), (2,)), 4, d.size(1), 2), 6, d.size(1), {"center": False}],
    **alike(on_pairs, overlapped),
)

# These matrices' eigenvalues are real and lie apart, so sorting them settles their order.
row(
    "linalg.eigvals",
    lambda d: [matrices(d)],
    lambda A: np.sort(np.linalg.eigvals(A).real),
    call=lambda function, A: function(A).real.sort().values,
)


def weighted(function: Callable[..., Any], A: Any) -> Any:
    """A sum over the eigenpairs, which has neither their order nor their signs."""
    values, vectors = function(A)
    return (values[..., None, :] * vectors * vectors.conj()).real.sum(-1)


row("linalg.eig", lambda d: [matrices(d)], **alike(weighted, np.linalg.eig))


def window(name: str, curve: Callable[..., Any], **settings: Any) -> None:
    """`curve` takes each point's distance from the middle, and the distance between the ends."""

    def reference(M: int, sym: bool, **_: Any) -> Any:
        span = M - 1 if sym else M
        return curve(abs(np.arange(M) - span / 2), span) if M > 1 else np.ones(M)

    row(f"signal.windows.{name}", lambda d: [d.long(), {"sym": d.flag(), **settings, **d.options()}], reference)


def cosines(*weights: float) -> Callable[..., Any]:
    return lambda x, span: sum(weight * np.cos(2 * np.pi * k * x / span) for k, weight in enumerate(weights))


window("hann", cosines(0.5, 0.5))
window("hamming", cosines(0.54, 0.46))
window("blackman", cosines(0.42, 0.5, 0.08))
window("nuttall", cosines(0.3635819, 0.4891775, 0.1365995, 0.0106411))
window("general_hamming", cosines(0.7, 0.3), alpha=0.7)
window("general_cosine", cosines(0.5, 0.3, 0.2), a=(0.5, 0.3, 0.2))
window("bartlett", lambda x, span: 1 - 2 * x / span)
window("cosine", lambda x, span: np.cos(np.pi * x / (span + 1)))
window("kaiser", lambda x, span: np.i0(5 * np.sqrt(1 - (2 * x / span) ** 2)) / np.i0(5), beta=5)
window("gaussian", lambda x, span: np.exp(-x * x / 18), std=3)
window("exponential", lambda x, span: np.exp(-x / 4), tau=4)
