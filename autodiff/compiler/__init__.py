"""`ad.compile`: capture a function once, and replay it for as long as it would do the same."""

from autodiff.compiler.function import CompiledFunction, capture, compile

__all__ = ["CompiledFunction", "capture", "compile"]
