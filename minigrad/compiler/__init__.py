"""`mg.compile`: trace a function once into a straight-line program, and replay that while its guards hold."""

from minigrad.compiler.compiled import Compiled, compile

__all__ = ["Compiled", "compile"]
