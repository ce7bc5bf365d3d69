"""Normal distributions of vectors."""

from __future__ import annotations

from collections.abc import Sequence

import autodiff as ad
from autodiff import linalg
from autodiff.distributions import constraints
from autodiff.distributions.distribution import Distribution
from autodiff.distributions.normal import LOG_ROOT_TAU
from autodiff.distributions.utils import lazy_property
from autodiff.functions.arguments import require_ndim, require_tensors
from autodiff.linalg.operands import identity
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, ShapeError
from dispatch.layout import broadcast_shapes


def whitened(factor: Tensor, columns: Tensor) -> Tensor:
    """The sum of squares of `inv(factor) @ columns`."""
    return linalg.solve_triangular(factor, columns.to(factor.dtype), upper=False).square().sum((-2, -1))


def _log_diagonal(factor: Tensor) -> Tensor:
    return factor.diagonal(0, -2, -1).log().sum(-1)


def _times(matrix: Tensor, vectors: Tensor) -> Tensor:
    return (vectors.unsqueeze(-2) @ matrix.mT).squeeze(-2)


class Gaussian(Distribution):
    """A normal distribution of vectors. Its matrices are not repeated over the batch, so each is factored once."""

    has_rsample = True
    support = constraints.real_vector
    loc: Tensor
    _factor: Tensor  # the covariance's Cholesky factor

    def _batched(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self.batch_shape, *matrix.shape[-2:])

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._batched(self._factor)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._batched(self._factor @ self._factor.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        return self._batched(self._factor.cholesky_inverse())

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    def _log_volume(self) -> Tensor:
        """Half the logarithm of the covariance's determinant."""
        return _log_diagonal(self._factor)

    def _squared_distance(self, offset: Tensor) -> Tensor:
        """The squared Mahalanobis distance of an offset from the mean."""
        return whitened(self._factor, offset.unsqueeze(-1))

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return -self._squared_distance(value - self.loc) / 2 - self._log_volume() - self.event_shape[0] * LOG_ROOT_TAU

    def entropy(self) -> Tensor:
        return (self._log_volume() + self.event_shape[0] * (0.5 + LOG_ROOT_TAU)).expand(self.batch_shape)


class MultivariateNormal(Gaussian):
    """Normal vectors, given one of their covariance, its inverse, and its Cholesky factor."""

    arg_constraints = {
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    _unbatched = ("_factor",)

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = {"covariance_matrix": covariance_matrix, "precision_matrix": precision_matrix, "scale_tril": scale_tril}
        if len(named := [(name, x) for name, x in given.items() if x is not None]) != 1:
            raise ArgumentError(f"MultivariateNormal: give exactly one of {', '.join(given)}")
        name, matrix = named[0]
        require_tensors("MultivariateNormal", loc, matrix)
        size = matrix.shape[-1] if matrix.ndim else 0
        if matrix.shape[-2:] != (size, size) or loc.shape[-1:] not in ((1,), (size,)):
            raise ShapeError(f"MultivariateNormal: {name} {matrix.layout} must be square, and fit loc {loc.layout}")
        batch = broadcast_shapes(loc.shape[:-1], matrix.shape[:-2], operation="MultivariateNormal")
        self.loc = loc.expand(*batch, size)
        super().__init__(batch, (size,), validate_args)
        setattr(self, name, self._batched(matrix))
        # The factorisation itself finds out whether a matrix is positive definite.
        self._require_in(constraints.symmetric if scale_tril is None else constraints.lower_cholesky, name, matrix)
        if precision_matrix is not None:  # factored in reverse order, it gives the covariance factor's inverse
            inverse = linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT
            self._factor = linalg.solve_triangular(inverse, identity(size, size, matrix), upper=False)
        else:
            self._factor = matrix if covariance_matrix is None else linalg.cholesky(matrix)

    @property
    def variance(self) -> Tensor:
        return self._factor.square().sum(-1).expand(self.loc.shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.loc + _times(self._factor, self._noise(ad.randn, sample_shape, self._factor))


class LowRankMultivariateNormal(Gaussian):
    """Normal vectors whose covariance is `cov_factor @ cov_factor.mT` plus the diagonal `cov_diag`."""

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }
    _unbatched = ("_factor", "_loadings", "_noise_variance", "_capacitance")

    def __init__(self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None) -> None:
        name = type(self).__name__
        require_tensors(name, loc, cov_factor, cov_diag)
        require_ndim(name, cov_factor, 2)
        if not loc.shape[-1:] == cov_diag.shape[-1:] == cov_factor.shape[-2:-1]:
            raise ShapeError(
                f"{name}: {loc.layout} and {cov_diag.layout} need a value for each row of {cov_factor.layout}"
            )
        shape = broadcast_shapes(loc.shape, cov_diag.shape, cov_factor.shape[:-1], operation=name)
        self.loc, self.cov_diag = loc.expand(shape), cov_diag.expand(shape)
        self.cov_factor = cov_factor.expand(*shape, cov_factor.shape[-1])
        super().__init__(shape[:-1], shape[-1:], validate_args)
        self._loadings, self._noise_variance, rank = cov_factor, cov_diag, cov_factor.shape[-1]
        # By Woodbury's identity, only this matrix of the factor's rank needs factoring.
        inner = cov_factor.mT @ (cov_factor / cov_diag.unsqueeze(-1))
        self._capacitance = linalg.cholesky(inner + identity(rank, rank, inner))

    @lazy_property
    def _factor(self) -> Tensor:
        return linalg.cholesky(self._loadings @ self._loadings.mT + self._noise_variance.diag_embed())

    @property
    def variance(self) -> Tensor:
        return (self._loadings.square().sum(-1) + self._noise_variance).expand(self.loc.shape)

    def _log_volume(self) -> Tensor:
        return _log_diagonal(self._capacitance) + self._noise_variance.log().sum(-1) / 2

    def _squared_distance(self, offset: Tensor) -> Tensor:
        scaled = offset / self._noise_variance
        return (offset * scaled).sum(-1) - whitened(self._capacitance, _times(self._loadings.mT, scaled).unsqueeze(-1))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        own = self._noise(ad.randn, sample_shape, self._loadings)
        shared = ad.randn(*own.shape[:-1], self._loadings.shape[-1], dtype=own.dtype, device=own.device)
        return self.loc + _times(self._loadings, shared) + self._noise_variance.sqrt() * own
