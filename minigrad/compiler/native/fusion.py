"""Grouping tasks into loop nests, so that the values between them stay in registers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from minigrad.arrays import Shape
from minigrad.compiler.native import ufuncs
from minigrad.compiler.native.layout import Layout
from minigrad.compiler.native.tasks import SMALL, InPython, Map, Product, Reduce, Repeat, Require, Store, Task
from minigrad.compiler.program import Variable

# Limits that keep the time to build in proportion to the program's length.
_LONGEST_NEST, _FURTHEST_MOVE = 100, 24
# A product's tile repeats the tasks that follow it for each of its rows, so they must be few.
_AFTER_A_PRODUCT = 3


class Group:
    """Tasks that run in one loop nest over `shape`. An InPython or a Repeat has no shape, and is alone in its group.

    The sets are of roots. They are dicts, to have an order, so that a program always gives the same machine code.
    """

    def __init__(self, task: Task, layout: Layout) -> None:
        self.tasks: list[Any] = [task]
        self.shape = _shape_of(task)
        self.body: list[Group] = []  # For a Repeat.
        self.is_native = type(task) is not InPython  # A loop always is: it calls Python for what it cannot do.
        self.reads = dict.fromkeys(root for operand in task.operands for root in layout.roots(operand))
        # What it reads from memory, and not just at the element in hand.
        is_elementwise = self.shape is not None and type(task) is not Product
        views = [operand for operand in task.operands if operand in layout.aliases or not is_elementwise]
        self.reads_around = dict.fromkeys(root for view in views for root in layout.roots(view))
        self.writes = dict.fromkeys([task.out] if task.out else [])
        self.in_registers = dict(self.writes) if type(task) in (Map, Product) else {}
        self.stored = dict(self.writes)  # What it leaves in memory.
        if type(task) is Store:
            indices = dict.fromkeys(layout.roots(task.part)[1:])
            self.reads, self.reads_around = self.reads | indices, self.reads_around | indices
        elif type(task) is Repeat:
            self.body = _body(task, layout)
            self.writes = self.stored = dict.fromkeys([task.counter, *task.carries, *task.stacks])
            inner = {root for group in self.body for root in group.writes} | {task.counter}
            self.reads |= {root: None for group in self.body for root in group.reads if root not in inner}
            self.reads_around = self.reads

    def take_in(self, earlier: Group) -> None:
        self.tasks = earlier.tasks + self.tasks
        for name in ("reads", "reads_around", "writes", "in_registers", "stored"):
            setattr(self, name, getattr(earlier, name) | getattr(self, name))

    def depends_on(self, earlier: Group) -> bool:
        return not (earlier.writes.keys().isdisjoint(self.reads) and earlier.writes.keys().isdisjoint(self.writes))

    def can_take_in(self, earlier: Group) -> bool:
        """Whether each element of this group needs only the same element of the earlier one."""
        if self.shape is None or self.shape != earlier.shape or len(self.tasks) + len(earlier.tasks) > _LONGEST_NEST:
            return False
        if type(self.tasks[0]) is Product:
            return False
        if type(earlier.tasks[0]) is Product and not self._is_cheap():
            return False
        unfinished = earlier.writes.keys() - earlier.in_registers.keys()
        return (
            unfinished.isdisjoint(self.reads)
            and earlier.in_registers.keys().isdisjoint(self.reads_around)
            and earlier.in_registers.keys().isdisjoint(self.writes)
        )

    def _is_cheap(self) -> bool:
        costly = ufuncs.LONG | ufuncs.ONE_AT_A_TIME
        are_maps = all(type(task) is Map and task.function not in costly for task in self.tasks)
        are_simple = are_maps and all(ufuncs.our_form(task.function, task.dtypes[-1]) for task in self.tasks)
        return are_simple and len(self.tasks) <= _AFTER_A_PRODUCT

    def flattened(self) -> Iterator[Group]:
        """This group, and all those inside it."""
        yield self
        for group in self.body:
            yield from group.flattened()


def _shape_of(task: Task) -> Shape | None:
    if isinstance(task, Map | Product):
        return task.out.shape
    if isinstance(task, Reduce | Require):
        return task.operands[0].shape
    return task.part.shape if isinstance(task, Store) else None


def fuse(tasks: Sequence[Task], outputs: Collection[Variable], layout: Layout) -> list[Group]:
    kept = set(map(layout.root, outputs))
    groups = _with_neighbours_joined(_with_producers_joined(tasks, kept, layout))
    readers = Counter(root for group in groups for root in group.reads | group.writes)
    for group in groups:
        group.stored = {
            root: None for root in group.writes if root not in group.in_registers or root in kept or readers[root] > 1
        }
    return groups


def _with_producers_joined(tasks: Sequence[Task], kept: set[Variable], layout: Layout) -> list[Group]:
    """Going backwards, a task joins the first group that uses its result. One that nothing uses is dropped."""
    groups: list[Group] = []
    first_user: dict[Variable, tuple[int, Group]] = {}
    for task in reversed(tasks):
        is_pure = type(task) in (Map, Reduce, Product) or (type(task) is InPython and task.instruction.is_movable)
        if is_pure and task.out not in first_user and task.out not in kept:
            continue
        own = Group(task, layout)
        place, group = first_user.get(task.out, (0, own)) if own.in_registers else (0, own)  # type: ignore[arg-type]
        if group is not own and group.can_take_in(own):
            group.take_in(own)
        else:
            place, group = len(groups), own
            groups.append(own)
        for root in own.reads | own.writes:
            if place >= first_user.get(root, (0,))[0]:
                first_user[root] = place, group
    return groups[::-1]


def _with_neighbours_joined(groups: list[Group]) -> list[Group]:
    """Groups that go over the same array share one pass, if either can move next to the other."""
    done: list[Group] = []
    for group in groups:
        place = len(done)
        large = [root for root in group.reads if root.size > SMALL and root.shape == group.shape]
        for other in range(len(done) - 1, max(len(done) - _FURTHEST_MOVE, 0) - 1, -1) if large else ():
            earlier, between = done[other], done[other + 1 :]
            if earlier.shape is None:
                break
            shares = any(root in earlier.reads or root in earlier.writes for root in large)
            if shares and type(earlier.tasks[0]) is not Product and group.can_take_in(earlier):
                can_rise = not any(map(group.depends_on, between))
                if can_rise or not any(each.depends_on(earlier) for each in between):
                    group.take_in(done.pop(other))
                    place = other if can_rise else len(done)
                    break
        done.insert(place, group)
    return done


def _body(loop: Repeat, layout: Layout) -> list[Group]:
    """A new carry is written over the old one if nothing needs that any more, and is otherwise copied at the end."""
    groups, copies = fuse(loop.tasks, loop.carries.values(), layout), []
    writer = {root: place for place, group in enumerate(groups) for root in group.writes}
    last_reader = {root: place for place, group in enumerate(groups) for root in group.reads}
    for old, new in loop.carries.items():
        is_free = last_reader.get(old, 0) <= writer[new] and old not in groups[writer[new]].reads_around
        if is_free and layout.strides(old) == layout.strides(new):
            layout.homes[new] = old
        else:
            copies.append(Group(Map(old, [new], None, [old.dtype]), layout))
    return groups + copies
