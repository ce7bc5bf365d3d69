"""Whatever is given in place of a tensor is either taken, or refused with one of the project's errors."""

import contextlib
from random import Random

import pytest

import autodiff as ad
from autodiff.testing.table import ROWS
from autodiff.testing.table.rows import function_named

NAMES = [
    name for name, row in ROWS.items() if name.startswith(("Tensor.", "special.")) or not ("." in name or row.call)
]


@pytest.mark.parametrize("name", NAMES)
def test_numbers_lists_and_arrays_in_place_of_tensors(name):
    example = ROWS[name].draw(Random(0))
    args, keywords = example.given([x.detach().clone() for x in example.tensors], ad.device("cpu"))
    for n, x in list(enumerate(args))[name.startswith("Tensor.") :]:
        for other in (2, [1.0, 2.0], x.double().numpy()) if ad.is_tensor(x) else ():
            with contextlib.suppress(ad.AutodiffError):
                function_named(name)(*args[:n], other, *args[n + 1 :], **keywords)


@pytest.mark.parametrize("name", ["sum", "clone", "logical_not", "tril", "isinf"])
def test_the_error_names_the_type_and_the_remedy(name):
    with pytest.raises(ad.DTypeError, match=r"got list; use autodiff\.tensor"):
        getattr(ad, name)([1.0])
