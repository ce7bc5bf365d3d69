"""A captured graph, as a notebook shows it."""

import itertools
from xml.etree import ElementTree

import autodiff as ad
from autodiff.compiler.drawing import MOST_NODES
from tests.autodiff.plans.samples import training_step


def test_every_node_has_a_box_of_its_own():
    step, _, arguments = training_step()
    graph = ad.capture(step, *arguments)
    groups = ElementTree.fromstring(graph._repr_svg_()).findall("{*}g")
    assert {group.find("{*}title").text for group in groups} >= set(repr(graph).splitlines()[: len(graph.nodes)])
    boxes = sorted([float(group.find("{*}rect").get(key)) for key in ("y", "x", "width")] for group in groups)
    for (y, x, width), (next_y, next_x, _) in itertools.pairwise(boxes):
        assert y < next_y or x + width < next_x


def test_an_empty_graph_is_drawn_and_a_huge_one_is_left_as_text():
    def long(x):
        for _ in range(MOST_NODES):
            x = x + 1
        return x

    assert ElementTree.fromstring(ad.capture(lambda: None)._repr_svg_()).findall("{*}g") == []
    assert ad.capture(long, ad.ones(1))._repr_svg_() is None
