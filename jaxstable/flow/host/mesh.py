"""Host steps inside `stable_shard_map`. Each piece is a `shard_map` executable, and Python holds `Block`s between them.

An array that all devices share is a plain replicated array, which the host may read.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxstable import errors, origins
from jaxstable.cache.functions import FunctionCache
from jaxstable.cache.reasons import HostLines
from jaxstable.capture import layouts, objects, rules, values, world
from jaxstable.capture.calls import Keywords
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.templates import Leaf, New, Part
from jaxstable.compat import originals, traces
from jaxstable.compat.classes import INFER_SPECS, ArrayImpl
from jaxstable.errors import ControlFlowError
from jaxstable.flow import mapping
from jaxstable.flow.host import blocks, eager
from jaxstable.flow.host.blocks import ARRAY, Block, BlockForm, Layout
from jaxstable.flow.host.pieces import PieceRunner, PieceTransform, WouldRaise
from jaxstable.flow.host.running import Host
from jaxstable.flow.mapping import WHOLE
from jaxstable.flow.runtime.calls import TAKE_A_FUNCTION
from jaxstable.flow.transform import Flow
from jaxstable.programs import jaxprs
from jaxstable.programs.running import same_on_every_process
from jaxstable.tracing import shardings
from jaxstable.tracing.transform import Shardings

_ONLY_REARRANGE = ("jax.tree", "jax._src.tree", "jax._src.tree_util", "jax._src.api_util")


@functools.lru_cache(256)
def _axes_of(spec: PartitionSpec) -> frozenset:
    return frozenset(jax.tree.leaves(spec.partitions)) | spec.unreduced | spec.reduced


def _is_transformed(function: Callable) -> bool:
    """As the result of `jax.grad(loss)` is. It goes by the name of what it wraps, whose closure may hold blocks."""
    module = function.__globals__.get("__name__", "") if type(function) is FunctionType else type(function).__module__
    is_jax = origins.package_of(module) in ("jax", "jaxlib")
    has_transforms = is_jax or any(library.has_transforms for library in rules.for_module(module))
    return has_transforms and hasattr(function, "__wrapped__")


def _same(value: object) -> object:
    return value


class _MeshPieces(PieceTransform):
    """Takes each block by its own spec, and gives one for each output that varies."""

    name = "stable_shard_map"
    shardings_word = "specs"
    is_mapped = True

    def __init__(self, host: "MeshHost") -> None:
        super().__init__(host.wrapper.flow_options)
        self.map_options = host.wrapper.map_options
        self._host = host
        self._final_specs = [spec for spec in jax.tree.leaves(host.wrapper.out_shardings) if spec is not INFER_SPECS]

    def lasting_key(self) -> Hashable:
        return self._host.wrapper.key

    def own_objects(self) -> Sequence[object]:
        return self._host, self._host.result_layout

    def captured_shardings(self, snapshot: Snapshot) -> dict[Node, Shardings]:
        held = (node for node in snapshot.of_kind(Kind.OBJECT) if type(node.value) is Block)
        return {node.children[ARRAY]: node.value.layout.spec for node in held if ARRAY in node.children}

    def holder_of(self, tracer: jax.Array, output: Callable[[object, Shardings], Leaf]) -> Part | None:
        axes = self._host.axes_of(tracer)
        if not axes:
            return None
        # Laid out as the function's result will be, it needs no further executable if it is that result.
        fitting = (spec for spec in self._final_specs if _axes_of(spec) == axes and len(spec) <= tracer.ndim)
        layout = Layout(next(fitting, PartitionSpec(jaxprs.ordered(axes))), is_stacked=not tracer.ndim)
        layout = self._host.result_layout if layout == self._host.result_layout else layout
        array = output(tracer[None] if layout.is_stacked else tracer, layout.spec)
        return New(BlockForm(self._host, layout), {ARRAY: array})

    def enclose(
        self, body: Callable, inputs: Sequence[jax.Array], shardings: Sequence[Shardings], argument_count: int
    ) -> list[jax.Array]:
        _, *subsets = self._host.subsets_of_axes()
        return mapping.enclose(self, body, inputs, shardings, [*self._final_specs, *map(PartitionSpec, subsets)])


class MeshHost(Host):
    """Whatever no piece has taken, and needs the devices, is a piece of one call."""

    def __init__(self, function: FunctionCache, wrapper: Flow) -> None:
        super().__init__(function, wrapper)
        self.transform = _MeshPieces(self)
        self._single_calls: dict[str, PieceRunner] = {}  # by the name of the function
        self._take_host_steps: set[str] = set()  # the names of those that have no form, and cannot be traced whole
        self._relayouts: dict[Hashable, Callable] = {}
        self._layouts: dict[tuple, Sequence[Layout | None]] = {}  # of arguments that are all arrays, by their types
        self.result_layout = Layout(wrapper.out_shardings)  # of a block that can be the result as it is

    def mesh(self) -> jax.sharding.Mesh | jax.sharding.AbstractMesh:
        return self.wrapper.map_options["mesh"] or jax.sharding.get_abstract_mesh()

    def axes(self) -> frozenset:
        return self.wrapper.map_options["axis_names"] or frozenset(self.mesh().axis_names)

    def subsets_of_axes(self) -> list[tuple]:
        """The empty one is first."""
        axes = jaxprs.ordered(self.axes())
        return [subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count)]

    def axes_of(self, tracer: jax.Array) -> frozenset:
        """Those on which it may differ between devices."""
        return jaxprs.varying_axes(tracer) if self.wrapper.map_options["check_vma"] else self.axes()

    # Entering and leaving

    def run(self, fun: Callable, args: tuple, kwargs: Keywords) -> Any:
        if kwargs:
            raise ValueError("Keyword arguments cannot be combined with in_specs. Pass them by position.")
        return self._result(self.callee(fun)(*self._local_arguments(args)))

    def route_for_one_array(self, fun: Callable, otherwise: Callable) -> Callable:
        """On several CPU devices each microsecond of Python costs four, so the usual call does all in one frame."""
        (layout,) = self._layouts.get((ArrayImpl,), [None])
        if layout is None:
            return otherwise
        block_of, counts, result_layout = blocks.maker(self, layout), self._function.counts, self.result_layout
        form: Any = self._forms.get(id(fun.__code__)) if type(fun) is FunctionType else None
        # With one parameter, its default is never needed.
        has_plain = getattr(form, "plain", None) is not None and form.original.co_argcount == 1
        code, namespace, plain = (form.original, form.namespace, form.plain) if has_plain else (None, None, _same)

        def call(fun: Callable, /, *args: Any, **kwargs: object) -> Any:
            is_usual = len(args) == 1 and type(args[0]) is ArrayImpl and not kwargs and HostLines.listener is None
            if not is_usual or not traces.is_top_level():
                return otherwise(fun, *args, **kwargs)
            counts.host_calls += 1
            is_plain = type(fun) is FunctionType and fun.__code__ is code and fun.__globals__ is namespace
            result = (plain if is_plain else self.callee(fun))(block_of(args[0]))
            return result.array if type(result) is Block and result.layout is result_layout else self._result(result)

        return call

    def _result(self, result: Any) -> Any:
        if type(result) is Block and result.layout is self.result_layout:
            return result.array
        return shardings.map_leaves(self._left, self.wrapper.out_shardings, result, "out_specs")

    def _local_arguments(self, args: tuple) -> list[object]:
        """The usual call passes only arrays, and cannot afford a walk over pytrees."""
        types = tuple(map(type, args))
        if (known := self._layouts.get(types)) is not None:
            return [arg if layout is None else Block(self, layout, arg) for arg, layout in zip(args, known)]
        local = [jax.tree.map(_same, arg, is_leaf=rules.is_stateful) for arg in args]  # copies, as in `shard_map`
        for position, prefix in shardings.of_arguments(self.wrapper, args).items():
            local[position] = shardings.map_leaves(self._entered, prefix, local[position], "in_specs")
        is_inferred = any(spec is INFER_SPECS for spec in jax.tree.leaves(self.wrapper.in_shardings))
        if not is_inferred and set(types) == {ArrayImpl}:
            self._layouts[types] = [each.layout if type(each) is Block else None for each in local]
        return local

    def _entered(self, leaf: Any, spec: Shardings) -> object:
        if type(leaf) is not ArrayImpl and not values.is_array(leaf):
            if rules.is_stateful(leaf) and any(map(_axes_of, jax.tree.leaves(spec))):
                raise ControlFlowError(
                    f"{origins.user_site()}: a function that takes host steps cannot split a {type(leaf).__name__} "
                    "across devices. Give it the spec P(), or pass its arrays."
                )
            if spec is None or not values.is_numeric_numpy(leaf):
                return leaf
            leaf = jnp.asarray(leaf)
        if spec is INFER_SPECS:
            spec = traces.inferred_spec(jax.typeof(leaf), self.axes())
        return Block(self, Layout(spec), leaf) if spec is not None and _axes_of(spec) else leaf

    def _left(self, leaf: Any, spec: Shardings) -> object:
        if type(leaf) is Block:
            if leaf.layout == (spec, False):
                return leaf.array
            return self._relayout(leaf.array, leaf.layout, spec, _same)
        if not values.is_jax_value(leaf):
            return leaf
        is_replicated = type(leaf) is ArrayImpl and leaf.is_fully_replicated and leaf.committed
        if is_replicated and not _axes_of(spec) and len(leaf.sharding.device_set) == self.mesh().size:
            return leaf
        return self._relayout(leaf, Layout(WHOLE), spec, _same)

    def _relayout(self, array: jax.Array, layout: Layout, spec: PartitionSpec, change: Callable) -> jax.Array:
        key = layout, spec, change.__code__
        if key not in self._relayouts:
            mapped = originals.shard_map(
                lambda block: change(block[0] if layout.is_stacked else block),
                in_specs=layout.spec,
                out_specs=spec,
                **self.wrapper.map_options,
            )
            self._relayouts[key] = originals.jit(mapped)
        with same_on_every_process():
            return self._relayouts[key](array)

    # For blocks

    def local_type(self, block: Block) -> jax.ShapeDtypeStruct:
        shape, sizes = list(block.array.shape), self.mesh().shape
        for dimension, axes in enumerate(block.layout.spec.partitions):
            shape[dimension] //= math.prod(sizes[axis] for axis in jax.tree.leaves(axes))
        return jax.ShapeDtypeStruct(shape[1:] if block.layout.is_stacked else shape, block.array.dtype)

    def read(self, block: Block) -> jax.Array:
        """Without `check_vma`, only the values can show that all devices have the same."""
        if not self.wrapper.map_options["check_vma"]:
            axes = jaxprs.ordered(self.axes())
            copies = self._relayout(block.array, block.layout, WHOLE, lambda own: jax.lax.all_gather(own, axes))
            if jnp.array_equal(copies, jnp.broadcast_to(copies[0], copies.shape), equal_nan=True):
                return copies[0]
        refusal = ControlFlowError(
            f"{origins.user_site()}: a host step needs the value of this array, and each device has its own. Make "
            "them agree first, as with lax.pmean or lax.pmax. A branch that each device decides for itself "
            "can hold no host step, and jax.debug.print shows each device's value."
        )
        errors.make_final(refusal)
        raise refusal

    def apply(self, function: Callable, /, *args: object, **kwargs: object) -> Any:
        def single_call() -> object:
            return function(*args, **kwargs)

        if not traces.has_concrete_values():
            raise eager.out_of_reach()
        name = world.name_of(function)
        if name not in self._single_calls:
            self._single_calls[name] = self.new_runner(single_call.__code__, blame=None)
        try:
            return self._single_calls[name].call(single_call)
        except WouldRaise as signal:
            raise signal.error or signal from None

    # For the form's code

    def without_form(self, function: Callable) -> Callable:
        if (step := layouts.step_to_callee(type(function))) is not None:  # a wrapper of ours, which is a helper here
            return self.callee(objects.read(function, step))
        module = str(getattr(function, "__module__", ""))
        if module in _ONLY_REARRANGE:
            return super().without_form(function)
        if _is_transformed(function):
            return functools.partial(self._call_on_mesh, function, True)
        package = origins.package_of(module)
        is_on_host = package in sys.stdlib_module_names or package == "numpy" or world.touch_of(function) is not None
        if is_on_host or id(function) in TAKE_A_FUNCTION:
            return function
        is_users = type(function) is FunctionType and not origins.is_library_function(function)
        return functools.partial(self._call_on_mesh, function, is_users or package == "jax")

    def _call_on_mesh(self, function: Callable, always: bool, /, *args: object, **kwargs: object) -> object:
        """Even without a block among its arguments, some may need the mesh, as `axis_index` does."""
        if not always and not any(type(leaf) is Block for leaf in jax.tree.leaves((args, kwargs))):
            return function(*args, **kwargs)
        name = world.name_of(function)
        if name not in self._take_host_steps:
            try:
                return self.apply(function, *args, **kwargs)
            except ControlFlowError as error:
                if errors.is_final(error) or not traces.has_concrete_values():
                    raise
                self.note(str(error).partition("\n")[0], origins.user_site())
                self._take_host_steps.add(name)
        return eager.call(self, lambda: function(*args, **kwargs))
