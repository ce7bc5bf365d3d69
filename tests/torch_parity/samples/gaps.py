"""The entries that do not simply pass. The tests fail for a gap that is not listed, and for one that has closed."""

ABSENT = """
    alias_copy as_strided_copy diagonal_copy expand_copy narrow_copy permute_copy split_with_sizes_copy squeeze_copy
    t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy
    native_batch_norm native_group_norm native_layer_norm grid_sampler_2d grid_sampler_3d
    as_strided_scatter chalf hash_tensor histogramdd igamma igammac constant_pad_nd
    geqrf ormqr pca_lowrank svd_lowrank linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve
    special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0 special.bessel_y1 special.spherical_bessel_j0
    special.modified_bessel_k0 special.modified_bessel_k1
    special.scaled_modified_bessel_k0 special.scaled_modified_bessel_k1
    special.chebyshev_polynomial_t special.chebyshev_polynomial_u
    special.chebyshev_polynomial_v special.chebyshev_polynomial_w
    special.shifted_chebyshev_polynomial_t special.shifted_chebyshev_polynomial_u
    special.shifted_chebyshev_polynomial_v special.shifted_chebyshev_polynomial_w
    special.hermite_polynomial_h special.hermite_polynomial_he
    special.laguerre_polynomial_l special.legendre_polynomial_p
""".split()  # noqa: SIM905

# Words of the error with which some of an entry's cases are refused. Its other cases must pass.
REFUSED = {
    "cdouble": "does not take complex numbers",  # with channels last
    "cfloat": "does not take complex numbers",
    "nn.functional.batch_norm": "takes (batch, channels, ...)",  # an empty vector
    "nn.LinearCrossEntropyLoss": "does not work in chunks",
    "nn.functional.avg_pool1d": "needs a floating tensor",
    "nn.functional.avg_pool2d": "needs a floating tensor",
    "nn.functional.avg_pool3d": "needs a floating tensor",
    "nn.functional.local_response_norm": "needs a floating tensor",
    "nn.functional.linear_cross_entropy.chunked": "does not work in chunks",
    "nn.functional.linear_cross_entropy.chunked_none": "does not work in chunks",
}
