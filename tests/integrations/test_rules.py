import ast
import concurrent.futures
import pathlib
import re
import subprocess
import sys
import weakref

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from absl import flags
from beartype import BeartypeConf
from checks import assert_close, python_calls
from flax import nnx
from IPython.core.inputtransformer2 import TransformerManager

import jaxstable as js
from jaxstable import integrations, origins
from jaxstable.capture import objects, rules
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.calls import Call
from jaxstable.capture.sources import ATTR, Step
from jaxstable.capture.usage import CALLED
from jaxstable.capture.walk import snapshot_of_call

X = jnp.ones(2)
LIBRARIES = ("flax", "optax", "equinox", "pytest", "IPython")


def snapshot_of(fun, *args):
    return snapshot_of_call(Call(fun, args, {}), CALLED, "fun", (), (), 10_000)


class Scaled(eqx.Module):
    scale: float

    def apply(self, x):
        return x * self.scale


def nnx_linear():
    return nnx.Linear(2, 2, rngs=nnx.Rngs(0))


def bound_dense(**options):
    return nn.Dense(2).bind({}, **options)


# Rules for classes

EXAMPLES = {
    integrations.linen.LinenModule: lambda: nn.Dense(2),
    integrations.linen.LinenScope: lambda: bound_dense().scope,
    integrations.linen.LinenModuleState: lambda: nn.Dense(2)._state,
    integrations.nnx.NnxVariable: lambda: nnx.Param(X),
    integrations.nnx.NnxPytree: nnx_linear,
    integrations.nnx.NnxAttributeKinds: lambda: nnx_linear()._pytree__nodes,
    integrations.nnx.NnxStateSharding: lambda: nnx.StateSharding({...: None}),
    integrations.nnx.NnxPrefix: lambda: nnx.prefix(nnx_linear(), {...: None}, graph=True),
    integrations.equinox.EquinoxModule: lambda: Scaled(2.0),
    integrations.equinox.EquinoxMethod: lambda: Scaled(2.0).apply,
    integrations.absl.FlagValues: flags.FlagValues,
    integrations.type_checkers.BeartypeSettings: BeartypeConf,
}
each_rule = pytest.mark.parametrize("rule_class", EXAMPLES, ids=lambda cls: cls.__name__)


def test_every_registered_class_rule_has_an_example():
    assert {type(rule) for rule in rules._class_rules} == set(EXAMPLES)


@each_rule
def test_a_rule_applies_to_the_real_class(rule_class):
    assert type(rules.for_value(EXAMPLES[rule_class]())) is rule_class


@each_rule
def test_a_rule_does_not_apply_to_a_plain_class_of_the_same_name(rule_class):
    real = type(EXAMPLES[rule_class]())
    for module in (__name__, real.__module__):
        plain = type(real.__name__, (), {"__module__": module})
        assert not rule_class().applies_to(plain)
        assert rules.for_class(plain) is rules.PLAIN


@each_rule
def test_the_attributes_that_a_rule_names_exist(rule_class):
    rule, instance = rule_class(), EXAMPLES[rule_class]()
    steps = {rule.value_slot, rule.flags_slot, rule.table_attribute, rule.write_only_attribute} - {None}
    assert steps <= objects.contents(instance).keys()
    for name in (*rule.hidden_attributes, *rule.unread_attributes(instance)):
        assert hasattr(instance, name), name


def test_a_class_that_its_library_has_renamed_is_an_error():
    with pytest.raises(AttributeError, match="Renamed"):
        rules.is_subclass(nn.Dense, "flax.linen.module", "Renamed")


def test_linen_keeps_its_bookkeeping_under_the_expected_names():
    class Model(nn.Module):
        pass

    assert set(integrations.linen._CLASS_BOOKKEEPING) <= vars(Model).keys()
    assert Step(ATTR, "scope") in objects.contents(bound_dense())
    assert Step(ATTR, "autoname_cursor") in objects.contents(bound_dense()._state)
    assert {"rng_counters", "reservations"} <= vars(bound_dense().scope).keys()


def test_only_an_unbound_linen_module_has_fixed_fields():
    rule = rules.for_class(nn.Dense)
    assert rule.has_fixed_fields(nn.Dense(2)) and rule.unread_attributes(nn.Dense(2))
    assert not rule.has_fixed_fields(bound_dense()) and not rule.unread_attributes(bound_dense())


@pytest.mark.parametrize(
    "options, must_inline", [({}, False), ({"mutable": True}, True), ({"rngs": {"dropout": jax.random.key(0)}}, True)]
)
def test_a_bound_linen_module_is_a_barrier(options, must_inline):
    module = bound_dense(**options)
    snapshot = snapshot_of(lambda: module)
    assert "belongs to a bound Flax module" in snapshot.obstacle
    assert snapshot.must_inline is must_inline


@pytest.mark.parametrize("make", [lambda: nnx.Param(X), nnx_linear], ids=["variable", "module"])
def test_a_trace_can_update_an_nnx_object_once_it_has_adopted_it(make):
    instance = make()
    rule, could_update = rules.for_value(instance), []
    assert rule.is_stateful and rule.can_update(instance)

    def traced():
        could_update.append(rule.can_update(instance))
        with pytest.raises(flax.errors.TraceContextError):
            rule.require_can_update(instance)
        rule.adopt(instance)
        rule.require_can_update(instance)
        could_update.append(rule.can_update(instance))

    jax.eval_shape(traced)
    assert could_update == [False, True]


def test_nnx_keeps_a_value_and_its_flags_where_the_rule_says():
    variable = nnx.Param(X)
    rule = rules.for_value(variable)
    assert objects.read(variable, rule.value_slot) is X
    flags = objects.read(variable, rule.flags_slot)
    assert flags and rules.holds_only_flags(flags)
    assert not rules.holds_only_flags(objects.read(nnx.Param(X, tag=True), rule.flags_slot))


@pytest.mark.parametrize("mark", [nn.compact, nn.nowrap, flax.linen.module.wrap_method_once])
def test_the_marks_that_linen_puts_on_a_method_are_known_flags(mark):
    marks = {name: value for name, value in vars(mark(lambda self: None)).items() if name != "__wrapped__"}
    assert marks and rules.holds_only_flags(marks)


def test_an_equinox_method_has_the_parts_of_a_bound_method():
    module = Scaled(2.0)
    method = module.apply
    assert rules.for_value(method).is_bound_method and not rules.for_value(module).is_bound_method
    assert method.__self__ is module and method.__func__(module, 3) == 6


def test_scalars_are_settings_only_in_equinoxs_own_layers():
    rule = rules.for_class(Scaled)
    assert rule.scalars_are_settings(eqx.nn.Dropout(0.5)) and not rule.scalars_are_settings(Scaled(2.0))


# Rules for libraries


def library_rule(cls):
    (rule,) = [rule for rule in rules.libraries if type(rule) is cls]
    return rule


@pytest.mark.parametrize("package", ["flax", "optax", "equinox"])
def test_a_package_with_a_rule_is_stateless(package):
    assert origins.is_stateless_package(f"{package}.inner")
    assert [rule.stateless_package for rule in rules.for_module(f"{package}.inner")] == [package]


def test_equinox_filters_in_the_expected_modules():
    filters = (eqx.filter_grad, eqx.partition, eqx.filter_jit, eqx.filter_vmap)
    assert {function.__module__ for function in filters} == set(integrations.equinox._FILTERING_MODULES)


def test_the_scalars_of_an_equinox_module_are_kept_only_if_the_code_filters():
    rule = library_rule(integrations.equinox.Equinox)
    filtering = snapshot_of(lambda module, other: eqx.partition(module, eqx.is_array), Scaled(2.0), 3.0)
    assert [node.value for node in rule.scalars_to_keep(filtering)] == [2.0]
    assert not rule.scalars_to_keep(snapshot_of(lambda module: module.scale, Scaled(2.0)))


def test_flax_may_be_used_by_any_library_but_those_known_not_to():
    rule = library_rule(integrations.flax.Flax)
    assert rule.may_be_used_by(["flax.linen"]) and rule.may_be_used_by(["jax", "model_zoo.layers"])
    assert not rule.may_be_used_by(["jax.numpy", "optax", "functools"])


def test_flax_flags_are_the_live_table_and_linen_needs_only_those_that_it_reads():
    rule = library_rule(integrations.flax.Flax)
    table, names = rule.flags(["flax.linen.linear", "jax"])
    assert names and rule.flags(["flax.nnx"]).names is None
    with flax.config.temp_flip_flag("return_frozendict", True):
        assert table["flax_return_frozendict"] is True
    assert table["flax_return_frozendict"] is False


def signs_hold(signs):
    return all(container[key] is default for container, key, default in signs.items) and not any(signs.empty)


def inside_a_linen_method(function):
    class Model(nn.Module):
        def __call__(self):
            return function(self)

    return Model().apply({})


def within(make_context):
    def run(function):
        with make_context():
            return function(None)

    return run


@pytest.mark.parametrize(
    "run",
    [
        within(lambda: nn.logical_axis_rules([("batch", "data")])),
        within(lambda: nn.intercept_methods(print)),
        inside_a_linen_method,
    ],
    ids=["axis rules", "interceptor", "running method"],
)
def test_flaxs_thread_state_and_its_signs_show_each_setting(run):
    state = library_rule(integrations.flax.Flax).thread_state()
    signs = state.signs(["flax.nnx"])

    def look(_):
        return state.read() is None, signs_hold(signs)

    assert [look(None), run(look), look(None)] == [(True, True), (False, False), (True, True)]


def test_only_the_main_thread_has_signs():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(library_rule(integrations.flax.Flax).thread_state().signs, []).result() is None


def test_a_linen_module_is_running_only_inside_its_method():
    assert inside_a_linen_method(lambda module: [each is module for each in rules.running_objects()]) == [True]
    assert rules.running_objects() == []


def test_linen_passes_the_methods_that_it_calls_through_the_rewriter():
    with library_rule(integrations.linen.Linen).rewriting_methods(lambda method: lambda: ("rewritten", method())):
        assert inside_a_linen_method(lambda _: 1) == ("rewritten", 1)
    assert inside_a_linen_method(lambda _: 1) == 1


def test_only_optax_may_turn_an_int_into_the_equal_float():
    rule, schedule = library_rule(integrations.optax.Optax), optax.cosine_decay_schedule(1.0, 10)
    assert rule.is_normalisation(schedule, 10, 10.0)
    assert not rule.is_normalisation(schedule, 10, 11.0)
    assert not rule.is_normalisation(lambda: None, 10, 10.0)


def test_pytest_owns_only_the_locals_call_of_a_rewritten_assert():
    def asserts(x):
        assert x

    def calls_locals(x):
        assert x
        return locals()

    rule = library_rule(integrations.pytest.Pytest)
    functions = (asserts, calls_locals, lambda: None)
    assert [rule.owns_locals_call(summarize(each.__code__).globals) for each in functions] == [True, False, False]


def test_pytest_rewrites_a_copy_of_the_tree_and_only_for_code_that_it_has_rewritten():
    def asserts(x):
        assert x

    rule, text = library_rule(integrations.pytest.Pytest), "assert x\n"
    tree = ast.parse(text)
    assert "@pytest_ar" in ast.unparse(rule.rewritten_module(asserts.__code__, tree, text, "test_example.py"))
    assert ast.unparse(tree) == "assert x"
    assert rule.rewritten_module(snapshot_of.__code__, tree, text, "test_example.py") is None


def test_magics_become_python_only_in_a_running_shell(monkeypatch):
    rule = library_rule(integrations.ipython.IPython)
    assert rule.is_cell_file("/tmp/ipykernel_12/345.py") and not rule.is_cell_file("train.py")
    monkeypatch.setattr("IPython.get_ipython", lambda: None)
    assert rule.cell_as_python("%pwd\n") == "%pwd\n"
    monkeypatch.setattr("IPython.get_ipython", TransformerManager)
    assert rule.cell_as_python("%pwd\n") == "get_ipython().run_line_magic('pwd', '')\n"


# The core does without the libraries

LATE_IMPORT = f"""
import sys

import jax.numpy as jnp

import jaxstable as js

x = jnp.ones(2)
js.stable_jit(lambda x: x * 2)(x)
js.cond_dispatch(lambda x: x if x.sum() > 0 else -x)(x)
js.stable_scan(lambda carry, each: (carry + each, None), 0.0, x)
print(sorted({{name.partition(".")[0] for name in sys.modules}} & {{"_pytest", *{LIBRARIES}}}))

import equinox as eqx
import flax.linen as nn
from flax import nnx

from jaxstable.capture import rules

print([type(rules.for_class(cls)).__name__ for cls in (nn.Dense, nnx.Linear, nnx.Param, eqx.nn.Linear)])

count = nnx.Variable(jnp.zeros(()))


@js.stable_jit
def step():
    count[...] += 1


step(), step()
print(count[...])

rule_count = js.stable_jit(lambda x: x * len(nn.get_logical_axis_rules()))
before = rule_count(x)
with nn.logical_axis_rules([("batch", "data")]):
    print(before, rule_count(x))
"""


@pytest.fixture(scope="module")
def late_import_output(tmp_path_factory):
    script = tmp_path_factory.mktemp("late_import") / "script.py"
    script.write_text(LATE_IMPORT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_using_jaxstable_imports_none_of_the_libraries(late_import_output):
    assert late_import_output[0] == "[]"


def test_rules_apply_to_a_library_that_is_imported_after_jaxstable_has_been_used(late_import_output):
    assert late_import_output[1:] == [
        "['LinenModule', 'NnxPytree', 'NnxVariable', 'EquinoxModule']",
        "2.0",
        "[0. 0.] [1. 1.]",
    ]


def test_the_core_mentions_no_library():
    package = pathlib.Path(js.__file__).parent
    paths = [path.relative_to(package) for path in sorted(package.rglob("*.py"))]
    core = [path for path in paths if path.parts[0] not in ("integrations", "api")]
    library = re.compile("flax|linen(?!o)|nnx|optax|equinox|pytest|ipython", re.IGNORECASE)  # but not `lineno`
    mentions = [
        f"{path}:{number}: {line}"
        for path in core
        for number, line in enumerate((package / path).read_text("utf-8").splitlines(), 1)
        if library.search(line)
    ]
    assert core and mentions == []


# A new rule


class Tracked:
    """Stands for a library's class, whose `last_used` changes all the time and never affects a result."""

    def __init__(self, scale):
        self.scale, self.last_used = scale, 0


class TrackedRule(rules.ClassRule):
    def applies_to(self, cls):
        return issubclass(cls, Tracked)

    def unread_attributes(self, instance):
        return ("last_used",)


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(rules, "_class_rules", list(rules._class_rules))
    monkeypatch.setattr(rules, "_by_class", weakref.WeakKeyDictionary())


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize("has_rule", [False, True])
def test_a_new_rule_changes_what_is_guarded(has_rule):
    tracked = Tracked(2)

    def scaled(x):
        return x * vars(tracked)["scale"]

    assert rules.for_class(Tracked) is rules.PLAIN
    if has_rule:
        rules.register(TrackedRule())
    fast = js.stable_jit(scaled)
    fast.clear_cache()
    fast(X)
    tracked.last_used += 1
    with python_calls("scaled") as traces:
        fast(X)
    assert len(traces) == (0 if has_rule else 1)
    tracked.scale = 3
    assert_close(fast(X), X * 3)


@pytest.mark.usefixtures("own_registry")
def test_of_two_rules_for_a_class_the_first_counts():
    first, second = TrackedRule(), TrackedRule()
    rules.register(first, second)
    assert rules.for_class(Tracked) is first
