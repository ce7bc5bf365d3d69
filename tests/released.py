"""Writes a function's signature as words, in the form that `released_names.txt` has them."""

import inspect

MARKS = {
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
    inspect.Parameter.KEYWORD_ONLY: ":",
}
PLAIN = (type(None), bool, int, float, str)


def words_of(function):
    """A parameter's name follows `:` if it is keyword-only. A default is spelled out if it is a plain value."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []

    def default(x):
        return "" if x is inspect.Parameter.empty else f"={x!r}".replace(" ", "_") if type(x) in PLAIN else "=..."

    return [f"{MARKS.get(x.kind, '')}{x.name}{default(x.default)}" for x in parameters]
