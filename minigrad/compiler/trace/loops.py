"""scan under tracing: its step is traced once, and the whole loop becomes one op whose rule is another such loop."""

from __future__ import annotations

import array
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import COMPLEX, FLOATS, Array, Function
from minigrad.autograd import Tensor, as_tensor, is_grad_enabled
from minigrad.autograd.gradients import rejoined, uses_only_our_rules
from minigrad.autograd.graph import Node, ancestry, backpropagate, between, ranks
from minigrad.autograd.journal import without_shared_writes
from minigrad.autograd.leaves import Leaf
from minigrad.autograd.tensor import wrap
from minigrad.compiler.capture import hooks
from minigrad.compiler.program import Variable, draw, without_dead_work
from minigrad.compiler.replay.loop import Step, run_loop
from minigrad.compiler.trace.tracer import Trace, Tracer, symbolic
from minigrad.errors import CompileError, raise_if_interruption
from minigrad.ops.op import op
from minigrad.ops.operand import Unsaved, plain
from minigrad.ops.outputs import Outputs, output, parts_of
from minigrad.ops.stand_in import every_value
from minigrad.transforms.batched import levels_of, moved, open_levels, spread, with_levels
from minigrad.transforms.reachable import is_an_iterator, reachable
from minigrad.transforms.scan import unrolled


@dataclass
class Body:
    """One step, as Tensors on Tracers. A loop's gradients are traced after it, in the same Trace."""

    trace: Trace
    first: int  # Where its own instructions start.
    carry: list[Tensor]
    xs: list[Tensor]
    captured: list[Tensor]  # Leaves that stand for the recorded Tensors that it uses from outside.
    new_carry: list[Tensor]
    ys: list[Tensor]
    # The backward loop works each step out again from these: its carry, and what cannot be done twice, such as a draw.
    saved: list[Tensor]


def scan(outer: Trace, step: Any, carry: list[Any], xs: list[Tensor], length: int) -> tuple[list[Any], list[Any]]:
    """A step that cannot be traced once for all, as when it writes to a shared Tensor, is unrolled."""
    if length == 1 or (before := hooks.unheard(_reachable_state, step.step)) is None:
        return unrolled(step, carry, xs, length)
    carry = [spread(leaf, levels=open_levels.get()) for leaf in carry]
    try:
        body, captured = _traced(Trace(outer), step, carry, xs)
    except Exception as error:
        raise_if_interruption(error)
        body = None
    if hooks.unheard(_reachable_state, step.step) != before:
        outer.fail(CompileError("scan's step changes a variable outside itself. Put that in the carry, or return it."))
    if body is None:
        return unrolled(step, carry, xs, length)
    if not any(each.requires_grad for each in (*carry, *xs, *captured)):
        body.saved = []
    results = list(map(as_tensor, _looped(body, [*carry, *xs, *captured], length, is_reversed=False)))
    return results[: len(carry)], results[len(carry) :]


def _reachable_state(step: Function) -> list[_Identity] | None:
    """Enough to tell whether Python's own state has changed. None if there is an iterator, which hides that."""
    found = list(reachable(step, hooks.attributes_of))
    return None if any(map(is_an_iterator, found)) else list(map(_Identity, found))


class _Identity:
    def __init__(self, value: Any) -> None:
        # `+=` changes an array's bytes, or a Tracer's variable.
        self.value = value
        has_bytes = issubclass(type(value), np.ndarray | bytearray | array.array | memoryview)
        self.contents = np.asarray(value).tobytes() if has_bytes else id(symbolic(every_value(value)))

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value and self.contents == other.contents


def _placeholder(trace: Trace, like: Array, is_stacked: bool, requires_grad: bool) -> Tensor:
    levels, values = levels_of(like), every_value(plain(like))
    example = np.asarray(getattr(values, "example", values))
    example = np.array(example.take(0, len(levels)) if is_stacked else example, order="C")[()]
    values = with_levels(Tracer(trace, trace.variable(example), example, is_shared=True), levels)
    return _leaf(values) if requires_grad and values.dtype in FLOATS | COMPLEX else wrap(values)


def _leaf(values: Array) -> Any:
    """Unlike a user's leaf, it may be complex."""
    tensor = wrap(values)
    tensor._node = tensor._leaf = Leaf(tensor)
    return tensor


def _traced(
    trace: Trace, step: Function, given_carry: list[Tensor], given_xs: list[Tensor]
) -> tuple[Body, list[Tensor]]:
    start, is_recorded = next(ranks), is_grad_enabled()
    carry = [_placeholder(trace, leaf, False, is_recorded) for leaf in given_carry]
    xs = [_placeholder(trace, x, True, is_recorded and x.requires_grad) for x in given_xs]
    with trace:
        new, ys = without_shared_writes(lambda: step(carry, xs))
        if trace.errors:
            raise trace.errors[0][1]
        # Each result gets a node of its own, even if it is just something that was captured.
        new, ys = [spread(leaf, levels=levels_of(old)) for leaf, old in zip(new, carry)], [y.copy() for y in ys]
    leaves, captured = _cut_loose([each._node for each in (*new, *ys) if each._node], trace, start)
    # A carry such as a clock may never meet anything that needs a gradient.
    sources = [_ancestors([leaf]) for leaf in new]
    active = {x._node for x in (*xs, *leaves, *(a for a, b in zip(carry, given_carry) if b.requires_grad))}
    for _ in carry:
        active |= {leaf._node for leaf, nodes in zip(carry, sources) if not active.isdisjoint(nodes)}
    for leaf in carry:
        leaf.requires_grad = leaf.requires_grad and leaf._node in active
    return Body(trace, 0, carry, xs, leaves, new, ys, [*carry, *_unrepeatable(trace, 0)]), captured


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


def _looped(body: Body, inputs: Sequence[Array], length: int, is_reversed: bool) -> list[Array]:
    """The last carry and the stacked ys."""
    is_ours = all(map(uses_only_our_rules, (*body.new_carry, *body.ys)))
    outputs = (loop if is_ours else users_loop)(*inputs, body=body, length=length, is_reversed=is_reversed)
    return [output(outputs, position=i) for i in range(len(body.carry) + len(body.ys))]


@op(complex=True)
def loop(*inputs: Array, body: Body, length: int, is_reversed: bool) -> Outputs:
    """The inputs are the carry, the xs and what is captured. The outputs are the carry, the ys and what is saved."""
    count, stacked = len(body.carry), [*body.ys, *body.saved]
    given = [symbolic(every_value(plain(each))) for each in (*body.carry, *body.xs)]
    results = [body.trace.written(every_value(plain(each))) for each in (*body.new_carry, *stacked)]
    instructions = without_dead_work(body.trace.instructions, tree.leaves(results, Variable), given, body.first)
    used = tree.leaves([results, *[each.variables for each in instructions]], Variable)
    free = [variable for variable in dict.fromkeys(used) if variable in body.trace.free]

    step = Step(instructions, [*given, *free], results, count)
    xs = [moved(every_value(x), len(levels_of(x)), 0) for x in inputs[count : len(given)]]
    arguments = tuple(map(every_value, inputs[:count])), tuple(xs), tuple([body.trace.free[each] for each in free])
    values = body.trace.outer.record(run_loop, (step, length, is_reversed, *arguments), {})  # type: ignore[union-attr]
    parts = [with_levels(value, levels_of(like)) for value, like in zip(values, body.carry)]
    for value, levels in zip(values[count:], map(levels_of, stacked)):
        parts.append(with_levels(moved(value, 0, len(levels)), levels))
    return Outputs(dict(enumerate(parts)))


def _loop_rule(g: Outputs, out: Any, *inputs: Array, body: Body, length: int, is_reversed: bool) -> list[Array]:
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
    backwards = Body(trace, first, carry, xs, body.captured, new, found[len(carry) :], saved)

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


def _carries_that_matter(body: Body, g: Outputs, ys: list[Tensor]) -> list[int]:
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
