import collections
import io
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstable as js

X = jnp.arange(4.0)
MESH = Mesh(np.array(jax.devices()), ("i",))

# Version 0.1.0 wrote these pickles, each of the expression above it. Never write them again with a later version.

# stable_jit(operator.neg)
JIT = (
    b"cjaxstable.wrapper\nwrap_with\np0\n(c_operator\nneg\np1\nccopy_reg\n_reconstructor\np2\n(cjaxstable.options\nJi"
    b"t\np3\nc__builtin__\nobject\np4\nNtp5\nRp6\n(dp7\nVoptions\np8\n(dp9\nsbtp10\nRp11\n."
)
# stable_jit(operator.mul, static_argnums=1, donate_argnums=0)
JIT_WITH_OPTIONS = (
    b"cjaxstable.wrapper\nwrap_with\np0\n(c_operator\nmul\np1\nccopy_reg\n_reconstructor\np2\n(cjaxstable.options\nJi"
    b"t\np3\nc__builtin__\nobject\np4\nNtp5\nRp6\n(dp7\nVoptions\np8\n(dp9\nVstatic_argnums\np10\nI1\nsVdonate_argnum"
    b"s\np11\nI0\nssVstatic\np12\nc__builtin__\nfrozenset\np13\n((lp14\nI1\natp15\nRp16\nsVdonated\np17\ng13\n((lp18"
    b"\nI0\natp19\nRp20\nsVin_places\np21\nNsVout_places\np22\nNsVjit_options\np23\n(dp24\nsVkey\np25\n(g16\ng20\nNN("
    b"ttp26\nsbtp27\nRp28\n."
)
# stable_jit(UserList.__getitem__, static_argnums=1).__get__(UserList([10, 20, 30]))
BOUND_METHOD = (
    b"cjaxstable.wrapper\nwrap_with\np0\n(c__builtin__\ngetattr\np1\n(ccopy_reg\n_reconstructor\np2\n(cUserList\nUser"
    b"List\np3\nc__builtin__\nobject\np4\nNtp5\nRp6\n(dp7\nVdata\np8\n(lp9\nI10\naI20\naI30\nasbV__getitem__\np10\ntp"
    b"11\nRp12\ng2\n(cjaxstable.options\nJit\np13\ng4\nNtp14\nRp15\n(dp16\nVoptions\np17\n(dp18\nVstatic_argnums\np19"
    b"\nI1\nssVstatic\np20\nc__builtin__\nfrozenset\np21\n((lp22\nI0\naVi\np23\natp24\nRp25\nsVdonated\np26\ng21\n((l"
    b"p27\ntp28\nRp29\nsVin_places\np30\nNsVout_places\np31\nNsVjit_options\np32\n(dp33\nsVkey\np34\n((g21\n((lp35\nI"
    b"1\nag23\natp36\nRp37\ng21\n((lp38\ntp39\nRp40\nNN(ttp41\nVbound\np42\ntp43\nsVtakes_self\np44\nI01\nsbtp45\nRp4"
    b"6\n."
)
# cond_dispatch(operator.truth, mode="host", max_iterations=7, max_paths=5, keep_unused=True)
DISPATCH = (
    b"cjaxstable.wrapper\nwrap_with\np0\n(c_operator\ntruth\np1\nccopy_reg\n_reconstructor\np2\n(cjaxstable.dispatch"
    b"\nDispatch\np3\nc__builtin__\nobject\np4\nNtp5\nRp6\n(dp7\nVoptions\np8\n(dp9\nVkeep_unused\np10\nI01\nssVstati"
    b"c\np11\nc__builtin__\nfrozenset\np12\n((lp13\ntp14\nRp15\nsVdonated\np16\ng12\n((lp17\ntp18\nRp19\nsVin_places"
    b"\np20\nNsVout_places\np21\nNsVjit_options\np22\n(dp23\ng10\nI01\nssVkey\np24\n((g15\ng19\nNN((g10\nI01\ntp25\nt"
    b"p26\ntp27\nVhost\np28\ng2\n(cjaxstable.flow.session\nLimits\np29\nc__builtin__\ntuple\np30\n(I5\nI7\ntp31\ntp32"
    b"\nRp33\ntp34\nsVmode\np35\ng28\nsVlimits\np36\ng33\nsbtp37\nRp38\n."
)
# stable_shard_map(operator.neg, in_specs=P("i"), out_specs=P("i"), check_vma=False, max_paths=5)
# In protocol 2, as JAX loses the contents of a PartitionSpec in protocol 0.
SHARD_MAP = (
    b"\x80\x02cjaxstable.wrapper\nwrap_with\nq\x00c_operator\nneg\nq\x01cjaxstable.shard_map\nShardMap\nq\x02)\x81q"
    b"\x03}q\x04(X\t\x00\x00\x00in_placesq\x05cfunctools\npartial\nq\x06c__builtin__\ngetattr\nq\x07cjax\nP\nq\x08X"
    b"\x07\x00\x00\x00__new__q\t\x86q\nRq\x0b\x85q\x0cRq\r(h\x0bh\x08X\x01\x00\x00\x00iq\x0e\x86q\x0f}q\x10(X\t\x00"
    b"\x00\x00unreducedq\x11c__builtin__\nfrozenset\nq\x12]q\x13\x85q\x14Rq\x15X\x07\x00\x00\x00reducedq\x16h\x12]q"
    b"\x17\x85q\x18Rq\x19uNtq\x1ab)Rq\x1bX\n\x00\x00\x00out_placesq\x1ch\x1bX\x08\x00\x00\x00_optionsq\x1d}q\x1e(X"
    b'\x04\x00\x00\x00meshq\x1fNX\n\x00\x00\x00axis_namesq h\x12]q!\x85q"Rq#X\t\x00\x00\x00check_vmaq$\x89uX\x03\x00'
    b"\x00\x00keyq%h\x1bh\x1bh\x1fN\x86q&h h#\x86q'h$\x89\x86q(\x87q)\x87q*X\x04\x00\x00\x00autoq+cjaxstable.flow.ses"
    b"sion\nLimits\nq,K\x05N\x86q-\x81q.\x87q/X\x04\x00\x00\x00modeq0h+X\x06\x00\x00\x00limitsq1h.ub\x86q2Rq3."
)
# CacheInfo(hits=3, retraces=2, compiles=1)
CACHE_INFO = (
    b"ccopy_reg\n_reconstructor\np0\n(cjaxstable.cache.functions\nCacheInfo\np1\nc__builtin__\ntuple\np2\n(I3\nI2\nI1"
    b"\ntp3\ntp4\nRp5\n."
)


@pytest.fixture(autouse=True)
def no_earlier_compiles():
    """Built-in functions share one count of compiles, which would grow into a warning."""
    js.stable_jit(operator.neg).clear_cache()


def options_of(wrapper):
    return wrapper._self_runner.transform.describe()


def test_released_stable_jit():
    fast = pickle.loads(JIT)
    assert type(fast) is type(js.stable_jit(abs))
    assert_close(fast(X), -X)


def test_released_stable_jit_keeps_its_static_and_donated_arguments():
    fast, donated = pickle.loads(JIT_WITH_OPTIONS), X + 1
    assert_close(fast(donated, 3), (X + 1) * 3)
    assert donated.is_deleted()
    assert_close(fast.lower(X, 3).compile()(X + 1), (X + 1) * 3)


def test_released_bound_method_keeps_its_instance_and_its_static_argument():
    fast = pickle.loads(BOUND_METHOD)
    assert fast.__self__ == collections.UserList([10, 20, 30])
    assert_close([fast(2), fast.lower(1).compile()()], [30, 20])


def test_released_cond_dispatch_keeps_its_options():
    fast = pickle.loads(DISPATCH)
    made_now = js.cond_dispatch(operator.truth, mode="host", max_iterations=7, max_paths=5, keep_unused=True)
    assert options_of(fast) == options_of(made_now)
    assert [bool(fast(x)) for x in X[:2]] == [False, True]
    with pytest.raises(js.ControlFlowError, match='mode="host"'):
        jax.vmap(fast)(X)


def test_released_stable_shard_map_keeps_its_options():
    fast = pickle.loads(SHARD_MAP)
    made_now = js.stable_shard_map(operator.neg, in_specs=P("i"), out_specs=P("i"), check_vma=False, max_paths=5)
    assert options_of(fast) == options_of(made_now)
    with jax.set_mesh(MESH):
        result = fast(X)
    assert result.sharding == NamedSharding(MESH, P("i"))
    assert_close(result, -X)


def test_released_cache_info():
    info = pickle.loads(CACHE_INFO)
    assert type(info) is type(js.stable_jit(abs).cache_info())
    assert (info.hits, info.retraces, info.compiles) == (3, 2, 1)


def opened_again(wrapper):
    """A copy made by pickle, and the module and name of everything of jaxstable's that the pickle names."""
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "jaxstable":
                named.add((module, name))
            return super().find_class(module, name)

    return Recorder(io.BytesIO(pickle.dumps(wrapper))).load(), named


def place_of(public):
    return public.__module__, public.__name__


@pytest.mark.parametrize(
    "public, options",
    [
        (js.stable_jit, {}),
        (js.stable_jit, {"static_argnums": 1, "keep_unused": True}),
        (js.cond_dispatch, {}),
        (js.cond_dispatch, {"mode": "host", "max_iterations": 7, "max_paths": 5, "static_argnums": 1}),
        (js.stable_shard_map, {"in_specs": (P("i"), P()), "out_specs": P("i"), "check_vma": False, "max_paths": 5}),
    ],
    ids=["jit", "jit with options", "dispatch", "dispatch with options", "shard_map"],
)
def test_a_new_pickle_names_only_the_public_function_and_keeps_its_options(public, options):
    fast = public(operator.mul, **options)
    copy, named = opened_again(fast)
    assert named == {place_of(public)}
    assert options_of(copy) == options_of(fast)
    assert options.items() <= options_of(copy).items()
    with jax.set_mesh(MESH):
        result = copy(X, 3)
    assert_close(result, X * 3)


@pytest.mark.parametrize("public", [js.stable_jit, js.cond_dispatch])
def test_a_new_pickle_of_a_bound_method_names_only_the_public_function_and_keeps_its_options(public):
    bound = public(collections.UserList.__mul__, static_argnums=1).__get__(collections.UserList([1.0]))
    copy, named = opened_again(bound)
    assert named == {place_of(public)}
    assert options_of(copy) == options_of(bound)
    assert copy(2) == collections.UserList([1.0, 1.0])


@pytest.mark.parametrize("public", [js.stable_jit, js.cond_dispatch])
def test_after_pickling_a_bound_method_counts_static_positions_as_before(public):
    copy, _ = opened_again(
        public(collections.UserList.__getitem__, static_argnums=1).__get__(collections.UserList([X]))
    )
    assert_close(copy.lower(0).compile()(), X)


@pytest.mark.parametrize("released", [JIT, JIT_WITH_OPTIONS, BOUND_METHOD], ids=["plain", "options", "bound"])
def test_a_released_pickle_is_saved_again_in_the_new_form(released):
    assert opened_again(pickle.loads(released))[1] == {place_of(js.stable_jit)}
