"""Reading jaxprs, and the parameters of their equations."""

import contextlib
import enum
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import NamedTuple, cast

import jax
from jax._src import core, source_info_util
from jax._src.sharding_impls import UnspecifiedValue
from jax.sharding import PartitionSpec

from jaxstable.compat import jits, originals, primitives
from jaxstable.compat.classes import JAXPR_CLASSES, AnyJaxpr, Atom, Aval, ClosedJaxpr, Equation, Jaxpr, JitFunction
from jaxstable.origins import is_jax_file, is_library_export, is_library_file

jaxpr_as_function = core.jaxpr_as_fun
_NamedAxisEffect = core.NamedAxisEffect

# Any equation


def open_jaxpr(jaxpr: AnyJaxpr) -> Jaxpr:
    """The form that has `constvars`, `invars` and `outvars`."""
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def consts_of(jaxpr: AnyJaxpr) -> list:
    """The values of its constvars."""
    return list(jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else []


def used_positions(jaxpr: AnyJaxpr) -> set[int]:
    """Those of the inputs that an equation takes, or that are outputs."""
    opened = open_jaxpr(jaxpr)
    named = set(map(id, itertools.chain(opened.outvars, *(eqn.invars for eqn in opened.eqns))))
    return {position for position, var in enumerate(opened.invars) if id(var) in named}


def with_inputs_in_order(closed: ClosedJaxpr, positions: Sequence[int]) -> ClosedJaxpr:
    """For a jaxpr without effects. It no longer has names for its inputs."""
    jaxpr = open_jaxpr(closed)
    invars, names = list(jaxpr.invars), jaxpr.debug_info._replace(arg_names=None)
    reordered = Jaxpr(jaxpr.constvars, [invars[n] for n in positions], jaxpr.outvars, jaxpr.eqns, debug_info=names)
    return ClosedJaxpr(reordered, consts_of(closed))


def aval_of(atom: Atom) -> Aval:
    """The type of an atom that is known to be an array."""
    return cast(Aval, atom.aval)


def name_of(eqn: Equation) -> str:
    """The name of its primitive, without the `_p` that a few have on some versions."""
    return eqn.primitive.name.removesuffix("_p")


def bind(eqn: Equation, operands: Iterable[object], **changed_params: object) -> list[jax.Array]:
    """Apply the equation to other operands, under the current trace."""
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params({**eqn.params, **changed_params}))
    return list(result) if eqn.primitive.multiple_results else [result]


@contextlib.contextmanager
def context_of(eqn: Equation) -> Iterator[None]:
    """Gives new equations the source line, names and settings of this one."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack), eqn.ctx.manager:
        yield


def named_as_inside(eqn: Equation) -> contextlib.AbstractContextManager:
    """Gives new equations the names that a profile would show for those inside this `jit`."""
    return source_info_util.extend_name_stack(f"jit({eqn.params['name']})")


def jit_like(eqn: Equation, function: Callable) -> Callable:
    """Jit a function that evaluates the body of this `jit`, which `can_enter`, under the same names."""
    jits.name_like(function, eqn.params["name"], body_of(eqn))
    return originals.jit(function, inline=eqn.params["inline"])


def is_jaxs_own_jit(eqn: Equation) -> bool:
    return is_jax_file(body_of(eqn).debug_info.func_filename or "")


def settings_of(eqn: Equation) -> Hashable:
    return eqn.ctx


def users_line(eqn: Equation) -> str:
    traceback = eqn.source_info.traceback
    frames: Sequence = traceback.frames if traceback else []
    for frame in frames:
        if not is_library_file(frame.file_name):
            return f"{frame.file_name}:{frame.line_num}"
    return "an unknown line"


def has_side_effects(eqn: Equation) -> bool:
    """Whether it does more than compute its results, so that it must not run after an exception."""
    if name_of(eqn) == primitives.PURE_CALLBACK:
        return True
    if name_of(eqn) in primitives.REF_LIFETIME:
        return False
    return not all(isinstance(effect, _NamedAxisEffect) for effect in eqn.effects)


# Jaxprs inside equations


def subjaxprs(eqn: Equation) -> Iterator[AnyJaxpr]:
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, JAXPR_CLASSES):
                yield item


def body_of(eqn: Equation) -> ClosedJaxpr:
    """The jaxpr of a `jit`, `scan`, `checkpoint` or `shard_map`, or of a function with a custom derivative."""
    return eqn.params["call_jaxpr" if has_custom_derivative(eqn) else "jaxpr"]


def branches_of(eqn: Equation) -> Sequence[ClosedJaxpr]:
    return eqn.params["branches"]


def jit_name(eqn: Equation) -> str | None:
    return eqn.params["name"] if name_of(eqn) == primitives.JIT else None


class WhileParts(NamedTuple):
    """The jaxprs of a `while`, and which of its operands are what."""

    test: ClosedJaxpr
    body: ClosedJaxpr
    test_consts: slice
    body_consts: slice
    carry: slice


def while_parts(eqn: Equation) -> WhileParts:
    params = eqn.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    operands = slice(body_start), slice(body_start, carry_start), slice(carry_start, None)
    return WhileParts(params["cond_jaxpr"], params["body_jaxpr"], *operands)


class ScanParts(NamedTuple):
    """A `scan`'s operands are constants, then the carry, then the scanned arrays."""

    const_count: int
    carry_count: int
    options: dict  # as `lax.scan` takes them


def scan_parts(eqn: Equation) -> ScanParts:
    params = eqn.params
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    if "ft_in" in params:  # in newer versions
        consts, carry, _ = params["ft_in"].unpack()
        return ScanParts(len(consts), len(carry), options)
    return ScanParts(params["num_consts"], params["num_carry"], options)


def bindings(eqn: Equation) -> list[tuple[AnyJaxpr, Sequence[Atom]]] | None:
    """Each jaxpr inside the equation with the operands that it starts from, or None if that is not known."""
    name, operands = name_of(eqn), eqn.invars
    if name == primitives.COND:
        return [(branch, operands[1:]) for branch in branches_of(eqn)]
    if name == primitives.WHILE:
        loop = while_parts(eqn)
        return [
            (loop.test, [*operands[loop.test_consts], *operands[loop.carry]]),
            (loop.body, [*operands[loop.body_consts], *operands[loop.carry]]),
        ]
    if name == primitives.LINEAR_SOLVE:  # each jaxpr takes its own constants first
        stops = list(itertools.accumulate(eqn.params["const_lengths"]))
        found = zip(eqn.params["jaxprs"], [0, *stops], stops)
        return [(inner, operands[start:stop]) for inner, start, stop in found if inner is not None]
    is_call = name in (primitives.JIT, primitives.SCAN, primitives.CHECKPOINT, primitives.SHARD_MAP)
    return [(body_of(eqn), operands)] if is_call or has_custom_derivative(eqn) else None


def can_enter(eqn: Equation) -> bool:
    """Whether the equation can be built again around changed contents, by public functions and with nothing lost."""
    name, params = name_of(eqn), eqn.params
    if name == primitives.JIT:
        shardings = (*params["in_shardings"], *params["out_shardings"])
        layouts = (*params["in_layouts"], *params["out_layouts"])
        return (
            all(isinstance(sharding, UnspecifiedValue) for sharding in shardings)
            and all(layout is None for layout in layouts)
            and not params["compiler_options_kvs"]
        )
    if name == primitives.COND:
        return "branches_platforms" not in params
    if name == primitives.SCAN:  # some outputs may be forwarded past its body
        return len(eqn.outvars) == len(open_jaxpr(body_of(eqn)).outvars)
    return name in (primitives.WHILE, primitives.CHECKPOINT, primitives.SHARD_MAP)


def bind_checkpoint(eqn: Equation, body: Jaxpr, added: Sequence[object], operands: Sequence[object]) -> list[jax.Array]:
    """Apply a `checkpoint` equation with another body, which takes the `added` operands first."""
    prevent_cse = eqn.params["prevent_cse"]
    if isinstance(prevent_cse, tuple):  # one flag for each operand
        prevent_cse = (False,) * len(added) + prevent_cse
    return bind(eqn, [*added, *operands], jaxpr=body, prevent_cse=prevent_cse)


# Meshes


class ShardMapParts(NamedTuple):
    """The options of a `shard_map`."""

    in_specs: tuple[PartitionSpec, ...]
    out_specs: tuple[PartitionSpec, ...]
    mesh: jax.sharding.Mesh
    axes: frozenset
    check_vma: bool

    def map(self, function: Callable, in_specs: tuple, out_specs: tuple) -> Callable:
        """Map another function over the same mesh and axes."""
        return originals.shard_map(
            function,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=self.axes,
            check_vma=self.check_vma,
        )


def shard_map_parts(eqn: Equation) -> ShardMapParts:
    params = eqn.params
    specs = tuple(params["in_specs"]), tuple(params["out_specs"])
    return ShardMapParts(*specs, params["mesh"], params["newly_manual_axes"], params["check_vma"])


def named_axes(eqn: Equation) -> tuple:
    """The axes that a collective or a cast names. For a plain reduction, these are positions."""
    named = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    return tuple(named) if isinstance(named, tuple | frozenset) else (named,)


def permute_pairs(eqn: Equation) -> Sequence[tuple[int, int]]:
    """The source and destination of each transfer of a `ppermute`."""
    return eqn.params["perm"]


def collective_name(eqn: Equation) -> str:
    """The function that the user called."""
    return name_of(eqn).removesuffix("_invariant").replace("psum", "psum (or pmean)")


# Parameters that hold Python code


class ParameterRole(enum.Enum):
    """What a parameter of an equation means for the program."""

    DATA = enum.auto()
    RULE = enum.auto()  # code that runs only under a transformation
    FIXED_RULE = enum.auto()  # the same, where it is a library's, and so is known by its identity
    CALLBACK = enum.auto()  # code that runs when the program does


_RULE_PARAMETERS = {
    primitives.CUSTOM_JVP: ("jvp_jaxpr_fun",),
    primitives.CUSTOM_VJP: ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    primitives.CUSTOM_VMAP: ("rule",),
    primitives.CHECKPOINT: ("policy",),
}
_MODULES_WITH_RULES = ("nn.functions", "numpy.ufuncs", "numpy.linalg", "lax.other", "scipy.special")


def parameters_of(eqn: Equation) -> Iterator[tuple[ParameterRole, str, object]]:
    """The role, name and value of each parameter that matters, in a fixed order."""
    primitive = name_of(eqn)
    for name, value in sorted(eqn.params.items()):
        if name in _RULE_PARAMETERS.get(primitive, ()):
            if primitive == primitives.CUSTOM_JVP:
                value = _builtin_rule(eqn) or value
            is_fixed = value is None or _is_builtin_rule(value) or is_library_export(value)
            yield ParameterRole.FIXED_RULE if is_fixed else ParameterRole.RULE, name, value
        elif name == "callback" and primitive in primitives.CALLBACKS:
            yield ParameterRole.CALLBACK, name, value
        elif (primitive, name) != (primitives.REDUCE, "computation"):  # its jaxpr is a parameter too
            yield ParameterRole.DATA, name, value


def has_custom_derivative(eqn: Equation) -> bool:
    return name_of(eqn) in (primitives.CUSTOM_JVP, primitives.CUSTOM_VJP)


def has_users_derivative(eqn: Equation) -> bool:
    """Whether it has a custom derivative that is not one of JAX's own, such as relu's."""
    name = name_of(eqn)
    return name == primitives.CUSTOM_VJP or (name == primitives.CUSTOM_JVP and _builtin_rule(eqn) is None)


@functools.lru_cache(1)
def _builtin_rule_ids(_modules_loaded: int) -> frozenset[int]:
    """Looked for again after each import, as JAX loads some of these modules only when they are used."""
    modules = [sys.modules.get(f"jax._src.{name}") for name in _MODULES_WITH_RULES]
    members = [member for module in modules if module for member in vars(module).values()]
    members += [jits.function_of(member) for member in members if type(member) is JitFunction]
    return frozenset(id(member.jvp) for member in members if type(member) is jax.custom_jvp)


def _is_builtin_rule(rule: object) -> bool:
    return id(rule) in _builtin_rule_ids(len(sys.modules))


def _builtin_rule(eqn: Equation) -> object:
    """The function behind the rule of a `custom_jvp_call` if it is one of JAX's own, else None."""
    found = eqn.params["jvp_jaxpr_fun"].f
    for variable in ("fn", "jvp"):
        if type(found) is not FunctionType or variable not in found.__code__.co_freevars:
            return None
        found = dict(zip(found.__code__.co_freevars, found.__closure__ or ()))[variable].cell_contents
    rule = getattr(found, "f", None)
    return rule if _is_builtin_rule(rule) else None
