"""scan under tracing: its step is traced once, and the whole loop becomes one op whose rule is another such loop."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import COMPLEX, FLOATS, Array, Function
from minigrad.autograd import Tensor, as_tensor, is_grad_enabled
from minigrad.autograd.gradients import rejoined, uses_only_our_rules
from minigrad.autograd.graph import Node, ancestry, backpropagate, between, ranks
from minigrad.autograd.leaves import Leaf
from minigrad.autograd.tensor import wrap
from minigrad.autograd.views import base_of
from minigrad.compiler.capture import hooks
from minigrad.compiler.program import Program, Variable, draw, without_dead_work
from minigrad.compiler.source import run_loop
from minigrad.compiler.trace.inputs import Overlay, Slot, form_of, slots
from minigrad.compiler.trace.tracer import Trace, Tracer, innermost, symbolic, without_a_way_back
from minigrad.errors import CompileError, ignoring_errors
from minigrad.ops.op import op
from minigrad.ops.operand import Unsaved, plain
from minigrad.ops.outputs import Outputs, output, parts_of
from minigrad.ops.stand_in import every_value
from minigrad.state import Stateful, postponed
from minigrad.transforms.batched import levels_of, moved, open_levels, spread, with_levels
from minigrad.transforms.reachable import Seen, is_an_iterator, reachable


@dataclass
class TracedStep:
    """One step, as Tensors on Tracers. A loop's gradients are traced after it, in the same Trace."""

    trace: Trace
    start: int  # The rank of the graph's newest node before it.
    first: int  # Where its own instructions start.
    carry: list[Tensor]
    xs: list[Tensor]
    captured: list[Tensor]  # Leaves that stand for the recorded Tensors that it uses from outside.
    new_carry: list[Tensor]
    ys: list[Tensor]
    # The backward loop works each step out again from these: its carry, and what cannot be done twice, such as a draw.
    saved: list[Tensor]


class NeedsUnrolling(CompileError):
    """A gradient was taken through a loop that trains, which only its separate steps can give."""


class LoopTracer:
    """Traces the step of a scan once. The state that the step writes, such as weights, rides in the carry."""

    def __init__(self, overlay: Overlay, step: Any, carry: list[Tensor], xs: list[Tensor]) -> None:
        self.overlay, self.outer, self.step, self.xs = overlay, innermost.get(), step, xs
        self.carry = [spread(leaf, levels=open_levels.get()) for leaf in carry]
        self.attributes: list[tuple[Any, str, Any]] = []  # Those that the step assigns to, with their values before it.
        self.groups: list[list[Slot]] = []  # The slots that it changes. Those in a group stay equal, as step counts do.

    def expect_writes(self, owners: Sequence[Stateful]) -> None:
        """If the step writes just these objects' arrays and counters, one trial is enough."""
        groups = defaultdict(list)
        for owner in owners:
            for name in owner.state_attributes:
                leaves = slots(owner, name, value := getattr(owner, name))
                if leaves and all(type(x) is Tracer and x.variable.kind is not float for x in leaves.values()):
                    self.attributes.append((owner, name, value))
                    for slot, leaf in leaves.items():
                        groups[_identity(leaf)].append(slot)
        self.groups = list(groups.values())

    def traced(self) -> TracedStep | None:
        """None if one step cannot stand for all, as when it creates an optimizer's state or branches on its x."""
        before = python_state(self.step.step)
        if any(is_an_iterator(each.value) for each in before):  # It would hide a change.
            return None
        body, marks = None, [len(trace.instructions) for trace in self.outer.lineage]
        with ignoring_errors():
            for _ in range(3):  # The first trial shows what the step writes, and the next one carries that.
                if (body := self._trial()) is not None:
                    break
                self._abandon(marks)
        if python_state(self.step.step) != before:
            problem = "scan's step changes a variable outside itself. Put that in the carry, or return it."
            self.outer.fail(CompileError(problem))
        if body is None:
            self._abandon(marks)
        return body

    def _abandon(self, marks: list[int]) -> None:
        """A trial leaves the work that is the same in every step outside the loop."""
        for trace, mark in zip(self.outer.lineage, marks):
            for instruction in trace.instructions[mark:]:
                instruction.is_abandoned = True

    def _give_values(self, values: Sequence[Any]) -> None:
        """Give each group of slots its value."""
        by_slot = {slot: value for group, value in zip(self.groups, values) for slot in group}
        for instance, name, old in self.attributes:
            leaves = iter([by_slot.get(slot, leaf) for slot, leaf in slots(instance, name, old).items()])
            object.__setattr__(instance, name, tree.mapped(lambda _, leaves=leaves: next(leaves), old))  # type: ignore[misc]

    def _trial(self) -> TracedStep | None:
        trace, start, is_recorded = Trace(self.outer), next(ranks), is_grad_enabled()
        self.starts = [wrap(_leaves(self.attributes)[group[0]]) for group in self.groups]
        with self.overlay.undoing_writes() as log:
            carry = [_placeholder(trace, leaf, False, is_recorded) for leaf in self.carry]
            xs = [_placeholder(trace, x, True, is_recorded and x.requires_grad) for x in self.xs]
            state = [_placeholder(trace, each, False, False) for each in self.starts]
            self._give_values(list(map(plain, state)))
            new, ys = _stepped(trace, self.step, carry, xs)
            attributes = list(log.before.values())
            after = [(instance, name, getattr(instance, name)) for instance, name, _ in attributes]
        if [form_of(each[2]) for each in attributes] != [form_of(each[2]) for each in after]:
            raise CompileError("The step changes the form of some state.")
        earlier_group = {slot: number for number, group in enumerate(self.groups) for slot in group}
        groups, old_leaves, new_leaves = defaultdict(list), _leaves(attributes), _leaves(after)
        for slot, old in old_leaves.items():
            if slot in earlier_group or _identity(old) != _identity(new_leaves[slot]):
                groups[earlier_group.get(slot), _identity(old), _identity(new_leaves[slot])].append(slot)
        if list(groups.values()) != self.groups:
            self.attributes, self.groups = attributes, list(groups.values())
            return None
        new_state = [wrap(new_leaves[group[0]]) for group in self.groups]
        return TracedStep(trace, start, 0, [*carry, *state], xs, [], [*new, *new_state], ys, [])

    @property
    def trains(self) -> bool:
        """Whether the step changes more than buffers."""
        changed = {slot.owner for group in self.groups for slot in group}
        owners = [instance for instance, _, _ in self.attributes if id(instance) in changed]
        return not all(isinstance(each, Tensor) and not each.requires_grad for each in owners)

    def results(self, body: TracedStep, length: Any) -> list[Tensor] | None:
        """The last carry and the stacked ys. None if the step reaches other steps by any way but the carry."""
        count, given = len(self.carry), [*self.carry, *self.starts, *self.xs]
        sources = [[x, new] for x, new in zip(given, body.new_carry)] + [[x] for x in self.xs]
        for leaf, each in zip([*body.carry, *body.xs], sources):  # Its own backward pass would go on from these.
            if leaf._node and leaf._node.grad is not None and any(x.requires_grad for x in each):
                return None
        if any(instance is base_of(x) for instance, _, _ in self.attributes for x in self.xs):
            return None
        if self.trains:
            outside = [x._node for x in given if x._node]
            outside += [node for node in _ancestors([*body.new_carry, *body.ys]) if node.rank > body.start]
            values = zip(_run(body, list(map(plain, given)), length, False), [*body.new_carry, *body.ys])
            results = [
                without_a_way_back(x, outside if like.requires_grad else [], NeedsUnrolling) for x, like in values
            ]
        else:
            captured = _prepare_for_gradients(body, given)
            results = list(map(as_tensor, _looped(body, [*given, *captured], length, is_reversed=False)))
        self._give_values(list(map(plain, results[count : len(body.carry)])))
        return [*results[:count], *results[len(body.carry) :]]


def _leaves(attributes: list[tuple[Any, str, Any]]) -> dict[Slot, Any]:
    return {slot: leaf for each in attributes for slot, leaf in slots(*each).items()}


def _identity(leaf: Any) -> object:
    return (type(leaf), leaf) if type(leaf) in (int, float, str) else id(symbolic(leaf))


def _stepped(trace: Trace, step: Function, carry: list[Tensor], xs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    token = postponed.set(tidying := list[Any]())
    try:
        with trace:
            new, ys = step(carry, xs)
            for tidy, _ in tidying:  # Python cannot step in now and then. In a kernel this costs next to nothing.
                tidy()
            if trace.errors:
                raise trace.errors[0][1]
            # Each result gets a node of its own, even if it is just something that was captured.
            return [spread(leaf, levels=levels_of(old)) for leaf, old in zip(new, carry)], [y.copy() for y in ys]
    finally:
        postponed.reset(token)


def python_state(root: Any) -> list[Seen]:
    """Enough to tell whether any of the Python objects that it can reach has changed."""
    found = hooks.without_hooks(list, reachable(root, hooks.attributes_of))
    return hooks.without_hooks(list, (Seen(each, symbolic(every_value(each))) for each in found))  # type: ignore[no-any-return]


def _placeholder(trace: Trace, like: Array, is_stacked: bool, requires_grad: bool) -> Tensor:
    levels, values = levels_of(like), every_value(plain(like))
    example: Any = getattr(values, "example", values)
    if type(example) not in (int, float):
        example = np.array(example.take(0, len(levels)) if is_stacked else example, order="C")[()]
    values = with_levels(Tracer(trace, trace.variable(example), example, is_shared=True), levels)
    return _leaf(values) if requires_grad and values.dtype in FLOATS | COMPLEX else wrap(values)


def _leaf(values: Array) -> Any:
    """Unlike a user's leaf, it may be complex."""
    tensor = wrap(values)
    tensor._node = tensor._leaf = Leaf(tensor)
    return tensor


def _prepare_for_gradients(body: TracedStep, given: list[Tensor]) -> list[Tensor]:
    """Returns the recorded Tensors that the step uses from outside."""
    roots = [each._node for each in (*body.new_carry, *body.ys) if each._node]
    body.captured, captured = _cut_loose(roots, body.trace, body.start)
    # A carry such as a clock may never meet anything that needs a gradient.
    sources = [_ancestors([leaf]) for leaf in body.new_carry]
    active = {x._node for x in (*body.xs, *body.captured, *(a for a, b in zip(body.carry, given) if b.requires_grad))}
    for _ in body.carry:
        active |= {leaf._node for leaf, nodes in zip(body.carry, sources) if not active.isdisjoint(nodes)}
    for leaf in body.carry:
        leaf.requires_grad = leaf.requires_grad and leaf._node in active
    if any(each.requires_grad for each in (*given, *captured)):
        body.saved = [*body.carry, *_unrepeatable(body.trace, 0)]
    return captured


def _unrepeatable(trace: Trace, first: int) -> list[Tensor]:
    sources: set[Variable] = set()
    for each in trace.instructions[first:]:
        is_item = each.function is operator.getitem and each.args[0] in sources and not each.args[0].is_array
        if each.function is draw or each.runs_users_code or is_item:
            sources.add(each.out)
    results = [each.out for each in trace.instructions if each.out in sources and (each.out.is_array or each.out.weak)]
    return [wrap(Tracer(trace, variable, np.zeros(variable.shape, variable.dtype))) for variable in results]


def _cut_loose(roots: list[Node], trace: Trace, start: int) -> tuple[list[Tensor], list[Tensor]]:
    """End the step's graph at new leaves wherever it leads outside. Returns those, and the Tensors outside."""

    def varies(value: Any) -> bool:
        return any(type(each) is Tracer and each.trace is trace for each in map(every_value, parts_of(value)))

    inner: set[Node] = set()
    outside: dict[Node, tuple[Tensor, Tensor]] = {}
    for node in ancestry(roots, start):
        values = [node.out, *node.inputs, *tree.leaves(node.settings)] if node.parents else []
        if values and (node in roots or any(map(varies, values)) or not inner.isdisjoint(node.parents)):
            inner.add(node)
            parents = list(node.parents)
            for position, (parent, value) in enumerate(zip(node.parents, node.inputs)):
                if parent is not None and parent not in inner and not varies(value):
                    if parent not in outside:
                        value = np.zeros(value.shape, value.dtype) if type(value) is Unsaved else value
                        leaf = _leaf(value)
                        leaf._node.rank = start + 1 / (len(outside) + 2)  # A node must be newer than its parents.
                        outside[parent] = leaf, wrap(value, parent)
                    parents[position] = outside[parent][0]._node
            node.parents = parents
    return [leaf for leaf, _ in outside.values()], [tensor for _, tensor in outside.values()]


def _looped(body: TracedStep, inputs: Sequence[Array], length: int, is_reversed: bool) -> list[Array]:
    """The last carry and the stacked ys."""
    is_ours = all(map(uses_only_our_rules, (*body.new_carry, *body.ys)))
    outputs = (loop if is_ours else users_loop)(*inputs, body=body, length=length, is_reversed=is_reversed)
    return [output(outputs, position=i) for i in range(len(body.carry) + len(body.ys))]


@op(complex=True)
def loop(*inputs: Array, body: TracedStep, length: int, is_reversed: bool) -> Outputs:
    """The inputs are the carry, the xs and what is captured. The outputs are the carry, the ys and what is saved."""
    return Outputs(dict(enumerate(_run(body, inputs, length, is_reversed))))


def _run(body: TracedStep, inputs: Sequence[Array], length: Any, is_reversed: bool) -> list[Array]:
    """Write the loop down as one instruction."""
    count, stacked = len(body.carry), [*body.ys, *body.saved]
    given = [symbolic(every_value(plain(each))) for each in (*body.carry, *body.xs)]
    results = [body.trace.written(every_value(plain(each))) for each in (*body.new_carry, *stacked)]
    instructions = without_dead_work(body.trace.instructions, tree.leaves(results, Variable), given, body.first)
    used = tree.leaves([results, *[each.variables for each in instructions]], Variable)
    free = [variable for variable in dict.fromkeys(used) if variable in body.trace.free]

    step = Program(
        [*given[count:], *free],
        instructions,
        results[count:],
        dict(enumerate(given[:count])),
        dict(enumerate(results[:count])),
    )
    xs = [moved(every_value(x), len(levels_of(x)), 0) for x in inputs[count : len(given)]]
    arguments = tuple(map(every_value, inputs[:count])), tuple(xs), tuple([body.trace.free[each] for each in free])
    guess = _guess(body, len(xs[0]) if xs else length)
    values = body.trace.lineage[-2].record(run_loop, (step, length, is_reversed, *arguments), {}, guess=guess)
    parts = [with_levels(value, levels_of(like)) for value, like in zip(values, body.carry)]
    for value, levels in zip(values[count:], map(levels_of, stacked)):
        parts.append(with_levels(moved(value, 0, len(levels)), levels))
    return parts


def _guess(body: TracedStep, length: int) -> tuple[Array, ...] | None:
    """Results of the right form, as if every step were the first. To run a long loop in NumPy would take too long."""
    root = body.trace.lineage[0]
    if root.runs_loops:
        return None
    root.has_guesses = True
    examples = [
        getattr(x, "example", x) for x in map(every_value, map(plain, (*body.new_carry, *body.ys, *body.saved)))
    ]
    carry = [x if type(x) in (int, float) else np.array(x, order="C")[()] for x in examples[: len(body.carry)]]
    return (*carry, *(np.repeat(np.asarray(y)[None], length, 0) for y in examples[len(carry) :]))


def _loop_rule(g: Outputs, out: Any, *inputs: Array, body: TracedStep, length: int, is_reversed: bool) -> list[Array]:
    """Go through the steps backwards. Carry the gradient of the carry, and the sums for what is captured."""
    trace, count, is_recorded = body.trace, len(body.carry), isinstance(out, Tensor)
    stacked, first_captured = [*body.ys, *body.saved], count + len(body.xs)
    moving = [i for i, x in enumerate(body.xs) if x.requires_grad]
    used = [i for i, y in enumerate(stacked) if count + i in g.parts and y.requires_grad]
    floats = _carries_that_matter(body, g, [stacked[i] for i in used])

    def starting(like: Tensor, value: Array = None) -> Array:
        value = np.zeros(like.shape, like.dtype) if value is None else value
        return spread(value, levels=(*levels_of(like), *open_levels.get()))

    given_carry = [*(starting(body.carry[i], g.parts.get(i)) for i in floats), *map(starting, body.captured)]
    given_g = [g.parts[count + i] for i in used]
    first = len(trace.instructions)
    carry = [_placeholder(trace, value, False, is_recorded) for value in given_carry]
    g_of_ys = [_placeholder(trace, value, True, is_recorded) for value in given_g]
    with trace, np.errstate(all="ignore"):  # The examples are from different steps, and so mean nothing together.
        roots = [*(body.new_carry[i] for i in floats), *(stacked[i] for i in used)]
        variables = [*(body.carry[i] for i in floats), *body.captured, *(body.xs[i] for i in moving)]
        found = _pulled_back(roots, [*carry[: len(floats)], *g_of_ys], variables, is_recorded)
        new = [*found[: len(floats)], *map(operator.add, carry[len(floats) :], found[len(floats) :])]
        new = [spread(leaf, levels=levels_of(old)) for leaf, old in zip(new, carry)]
    xs, saved = [*body.xs, *body.saved, *g_of_ys], [*carry, *_unrepeatable(trace, first)] if is_recorded else []
    backwards = TracedStep(trace, body.start, first, carry, xs, body.captured, new, found[len(carry) :], saved)

    kept = [output(out, position=count + len(body.ys) + i) for i in range(len(body.saved))]
    given_xs = [*inputs[count:first_captured], *kept, *given_g]
    reached = _ancestors([*new, *backwards.ys])
    given_xs = [value if x._node in reached else plain(value) for x, value in zip(xs, given_xs)]
    results = _looped(backwards, [*given_carry, *given_xs, *inputs[first_captured:]], length, not is_reversed)
    positions = [*floats, *range(first_captured, len(inputs)), *(count + i for i in moving)]
    shares = dict(zip(positions, results))
    return [shares[i] if i in shares else np.zeros(x.shape, x.dtype) for i, x in enumerate(inputs)]


def _ancestors(tensors: list[Tensor]) -> set[Node]:
    return set(ancestry(tensor._node for tensor in tensors if tensor._node))


def _carries_that_matter(body: TracedStep, g: Outputs, ys: list[Tensor]) -> list[int]:
    """The others would get a gradient of 0, and 0 times an infinite slope is NaN."""
    found: list[int] = []
    while True:
        reached = _ancestors([*ys, *(body.new_carry[i] for i in found)])
        more = [i for i, x in enumerate(body.carry) if x.requires_grad and (i in g.parts or x._node in reached)]
        if more == found:
            return found
        found = more


loop.defvjp_joint(_loop_rule)
# jvp and jacobian trust built-in rules to be linear in g. A loop around a user's rule must not pass for one.
users_loop = op(complex=True)(loop.forward)
users_loop.defvjp_joint(_loop_rule)
users_loop.built_in = False


def _pulled_back(roots: list[Tensor], seeds: list[Tensor], variables: list[Any], is_recorded: bool) -> list[Tensor]:
    """Unlike `gradients`, this does not look for NaN at each step. Whoever started the backward pass does that once."""
    if not variables:
        return []
    starts = [(root._node, seed if is_recorded else plain(seed)) for root, seed in zip(roots, seeds) if root._node]
    within = between([x._node for x in variables], [node for node, _ in starts])
    found = dict(backpropagate(starts, within, rejoined if is_recorded else None))
    return [as_tensor(found[x._node] if x._node in found else np.zeros(x.shape, x.dtype)) for x in variables]
