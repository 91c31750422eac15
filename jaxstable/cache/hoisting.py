"""Which captured values may become inputs of the program, and the check that Python's arithmetic is kept."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import compat, jaxprs
from jaxstable.capture import values
from jaxstable.capture.graph import Kind, Node, Snapshot

_MAX_REMEMBERED = 50_000
_MOVES_DATA = frozenset({"convert_element_type", "broadcast_in_dim", "reshape", "pvary", "stage", "reshard"})


@dataclasses.dataclass
class Lessons:
    """What earlier traces of a function have shown, by `Node.path`."""

    needed: set[int] = dataclasses.field(default_factory=set)  # Python needs the value
    varying: set[int] = dataclasses.field(default_factory=set)
    floats: dict[int, Any] = dataclasses.field(default_factory=dict)
    writes: bool = False  # it changes state that it also reads
    runs_late: set[bool] = dataclasses.field(default_factory=set)  # at top level or not, late code holds captures
    overruns: int = 0  # walks in a row that went over budget

    def note_floats(self, snapshot: Snapshot) -> None:
        if len(self.floats) > _MAX_REMEMBERED:
            self.floats.clear()
        for node in filter(_is_float, snapshot.nodes):
            if values.differs(self.floats.setdefault(node.path, node.value), node.value):
                self.varying.add(node.path)


def _is_float(node: Node) -> bool:
    return node.kind is Kind.CONSTANT and type(node.value) in (float, np.float32, np.float64)


def is_host_value(node: Node) -> bool:
    return node.kind in (Kind.CONSTANT, Kind.NUMPY)


def candidates(snapshot: Snapshot, pinned: set[Node], lessons: Lessons) -> list[Node]:
    def flows_into_jax(node: Node) -> bool:
        overloaded = node.is_operand and snapshot.overloads_operators
        return node.is_direct and not overloaded and node not in pinned and node.path not in lessons.needed

    found = [node for node in snapshot.of_kind(Kind.ARRAY) if node not in pinned]
    if snapshot.catches_errors:  # the trace would succeed, by another path, with a tracer in its place
        found = [node for node in found if not node.is_converted or values.is_tracer(node.value)]
    if snapshot.tests_identity:  # two tracers for one array would make `a is b` false
        names = collections.Counter(id(node.value) for node in found if not node.is_direct)
        found = [node for node in found if names[id(node.value)] < 2 or node.stateful or values.is_tracer(node.value)]
    if jax.distributed.is_initialized():
        # What has varied so far may differ between processes, and their programs must not.
        return found + [node for node in snapshot.nodes if _is_float(node) and flows_into_jax(node)]
    arrays = [node for node in snapshot.of_kind(Kind.NUMPY) if node.value.ndim and values.is_numeric_numpy(node.value)]
    found += filter(flows_into_jax, arrays)
    floats = [node for node in snapshot.nodes if node.path in lessons.varying and _is_float(node)]
    # If one of them needs a retrace anyway, a single program with holes serves them all.
    return found + floats if all(map(flows_into_jax, floats)) else found


def may_swap_const(snapshot: Snapshot, node: Node) -> bool:
    """Whether an array that was traced as a const can have had no other influence on the trace."""
    aval = jax.typeof(node.value)
    is_data = isinstance(aval, jax.core.ShapedArray) and aval.ndim > 0 and jnp.issubdtype(aval.dtype, jnp.inexact)
    return is_data and node.is_direct and not snapshot.evaluates_early and not snapshot.overloads_operators


def python_arithmetic(closed: Any, inputs: Mapping[int, Node]) -> set[Node]:
    """The floats and NumPy arrays among the inputs with which Python itself would have computed."""
    found: set[Node] = set()
    jaxpr = compat.open_jaxpr(closed)[0]
    _follow(closed, {jaxpr.invars[position]: frozenset([node]) for position, node in inputs.items()}, found)
    return found


def _follow(closed: Any, on_host: dict[Any, frozenset[Node]], found: set[Node]) -> list[frozenset[Node] | None]:
    """`on_host` maps each variable that eager Python would hold outside JAX to the inputs behind it."""
    jaxpr, consts = compat.open_jaxpr(closed)
    on_host.update((var, frozenset()) for var, const in zip(jaxpr.constvars, consts) if not values.is_array(const))

    def origin(atom: Any) -> frozenset[Node] | None:
        return frozenset() if isinstance(atom, compat.Literal) else on_host.get(atom)

    for eqn in jaxpr.eqns:
        operands, name = [origin(atom) for atom in eqn.invars], eqn.primitive.name
        involved = frozenset().union(*filter(None, operands))
        if name in _MOVES_DATA and len(operands) == 1 and operands[0] is not None:
            on_host[eqn.outvars[0]] = involved
            if eqn.outvars[0].aval.dtype != eqn.invars[0].aval.dtype:
                found.update(filter(_was_narrowed, involved))
        elif not involved:
            continue
        elif (inner := jaxprs.bindings(eqn)) is not None:
            for body, atoms in inner:
                invars = compat.open_jaxpr(body)[0].invars
                known = {var: nodes for var, atom in zip(invars, atoms) if (nodes := origin(atom)) is not None}
                outputs = _follow(body, known, found)
                if name == "jit":
                    on_host.update((var, nodes) for var, nodes in zip(eqn.outvars, outputs) if nodes is not None)
        elif None not in operands or any(jaxprs.subjaxprs(eqn)):
            found.update(node for node in involved if node.is_operand)
    return [origin(atom) for atom in jaxpr.outvars]


def _was_narrowed(node: Node) -> bool:
    """As an input it is rounded to 32 bits first, and rounding twice can give another answer."""
    return np.asarray(node.value).dtype != jax.typeof(node.value).dtype
