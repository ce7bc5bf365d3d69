"""A call that release 0.1.0 took is still taken. `released_names.txt` was written from that release: never edit it."""

import pkgutil
from pathlib import Path

from tests.released import words_of

RELEASED = [line.split() for line in Path(__file__).with_name("released_names.txt").read_text("utf-8").splitlines()]


def name_of(word):
    return word.partition("=")[0].lstrip(":")


def breaks(old, new):
    """The ways in which a call that suited the `old` parameters might not suit the `new` ones."""
    by_name, marks = {name_of(word): word for word in new}, {word.count("*") for word in new}
    for position, word in enumerate(old):
        if word.startswith("*"):
            if word.count("*") not in marks:
                yield f"{word} is gone"
        elif name_of(word) not in by_name:
            yield f"{word} is gone"
        elif "=" in word and by_name[name_of(word)].lstrip(":") != word.lstrip(":"):
            yield f"{word} became {by_name[name_of(word)]}"
        elif not word.startswith(":") and [x.partition("=")[0] for x in new[position : position + 1]] != [
            name_of(word)
        ]:
            yield f"{word} has moved"
    known = set(map(name_of, old))
    yield from (f"{x} is new and required" for x in new if old and name_of(x) not in known and not {*x} & {"=", "*"})


def test_every_released_name_takes_its_released_arguments():
    found = {name: list(breaks(old, words_of(pkgutil.resolve_name(name)))) for name, *old in RELEASED}
    assert len(found) > 1000 and {name: reasons for name, reasons in found.items() if reasons} == {}


def test_each_kind_of_break_is_noticed():
    old = ["a", "b=1", ":c=None"]
    assert not list(breaks(old, ["a", "b=1", "d=2", "c=None"]))
    for new in (["a", "b=1"], ["a", "b=2", ":c=None"], ["a", ":b=1", ":c=None"], [*old, ":d"], ["b=1", "a", ":c=None"]):
        assert list(breaks(old, new))
