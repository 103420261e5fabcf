"""Trees: dicts, lists, tuples and namedtuples inside one another. Everything else in them is a leaf."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

Path: TypeAlias = tuple[Any, ...]  # The keys that lead from the root to a value.
Branches: TypeAlias = Iterable[tuple[Any, Any]] | None
Test: TypeAlias = Callable[[Any], bool]

_CONTAINERS = frozenset([tuple, list, dict, OrderedDict])


def is_container(value: Any) -> bool:
    """Only exact types count, as a subclass may need more than its items to be built again."""
    return type(value) in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_make"))


def branches(value: Any) -> Branches:
    """The (key, item) pairs of any list, tuple or mapping, and None for other things."""
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    return value.items() if isinstance(value, (dict, Mapping)) else None  # `dict` is the quicker test.


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def rebuilt(container: Any, items: list[Any]) -> Any:
    """A container like this one, with other items."""
    if (kind := type(container)) is tuple or kind is list:
        return kind(items)
    if isinstance(container, dict):
        return kind(zip(container, items))
    return getattr(kind, "_make", kind)(items)


def fold(
    tree: Any,
    leaf: Callable[[Any, Path], Any],
    join: Callable[[Any, list[Any], Path], Any],
    is_branch: Test = is_container,
    path: Path = (),
) -> Any:
    """Turn each leaf into `leaf(value, path)`, and then each container into `join(container, items, path)`."""
    if not is_branch(tree):
        return leaf(tree, path)
    return join(tree, [fold(item, leaf, join, is_branch, (*path, key)) for key, item in branches(tree) or ()], path)


def mapped(function: Callable[[Any], Any], tree: Any, is_branch: Test = is_container) -> Any:
    """The same tree, with `function` applied to each leaf. It is quicker than `fold`, as it builds no paths."""
    if not is_branch(tree):
        return function(tree)
    return rebuilt(tree, [mapped(function, item, is_branch) for item in _items(tree)])


def converted(function: Callable[[Any], Any], tree: Any, is_branch: Test = is_container) -> Any:
    """As `mapped`, but None stands for no leaf, and stays."""
    return mapped(lambda value: value if value is None else function(value), tree, is_branch)


def leaves(tree: Any, kind: Any = object, is_branch: Test = is_container) -> list[Any]:
    """The leaves of one kind, in order."""
    if not is_branch(tree):
        return [tree] if isinstance(tree, kind) else []
    return [leaf for item in _items(tree) for leaf in leaves(item, kind, is_branch)]


def refilled(tree: Any, items: Iterable[Any]) -> Any:
    """The same tree, with these items in turn for its leaves. None stands for no leaf, and stays."""
    remaining = iter(items)
    if not is_container(tree):
        return tree if tree is None else next(remaining)
    return rebuilt(tree, [refilled(item, remaining) for item in _items(tree)])


def walk(
    value: Any, expand: Callable[[Any], Branches], path: Path = (), outer: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any]]:
    """Every value that `expand` leads to, outer ones first. Unlike a tree, these may refer back to each other."""
    if id(value) not in outer:
        yield path, value
        for key, item in expand(value) or ():
            yield from walk(item, expand, (*path, key), (*outer, id(value)))


def subscripts(path: Path) -> str:
    """A path as Python would write it: `[0]['weight']`."""
    return "".join(f"[{key!r}]" for key in path)
