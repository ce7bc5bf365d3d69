"""The registry of fusion providers."""

import pytest

import autodiff as ad
from autodiff.testing import assert_close


@pytest.fixture
def restored():
    before = ad.fusion.providers()
    yield
    for provider in ad.fusion.providers():
        ad.fusion.remove(provider.name)
    for provider in before:
        ad.fusion.register(provider)


def test_each_built_in_provider_saves_kernels_and_none_is_needed(restored):
    def function(x, w):
        return (x @ w + 1).relu(), (x * 2).log_softmax(1), (x * x).sum(0).sqrt()

    compiled, x, w = ad.compile(function), ad.randn(12, 20), ad.randn(20, 30)
    counts = []
    for name in ["horizontal", "matmul", "rows", "reduce", "elementwise"]:
        ad.fusion.remove(name)
        counts.append(len(compiled.plan(x, w).kernels))
    assert counts == sorted(set(counts))
    assert not ad.fusion.providers()
    for got, want in zip(compiled(x, w), function(x, w)):
        assert_close(got, want)


def test_names_are_checked(restored):
    with pytest.raises(ad.ArgumentError, match="already a provider named 'elementwise'"):
        ad.fusion.register(ad.fusion.providers()[0])
    with pytest.raises(ad.ArgumentError, match=r"no provider is named 'row'.*'rows'"):
        ad.fusion.remove("row")
    with pytest.raises(ad.ArgumentError, match="Provider subclass"):
        ad.fusion.register(ad.fusion.Provider)


@pytest.mark.filterwarnings("ignore:A lazy trace will run unfused")  # the wrong provider spoils those too
def test_a_replacement_must_fit_its_node(restored):
    class Wrong(ad.fusion.Provider):
        name = "wrong"

        def rewrite(self, graph):
            return ad.fusion.replace_nodes(graph, lambda node: (ad.sum, ad.fusion.operands(node)))

    ad.fusion.register(Wrong())
    with pytest.raises(ad.ArgumentError, match=r"replace exp, a float32\[3\], with a float32\[\]"):
        ad.compile(ad.exp)(ad.ones(3))
