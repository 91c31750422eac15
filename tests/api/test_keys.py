"""`key_by`."""

import gc
import threading
import weakref

import jax.numpy as jnp
import pytest
from checks import assert_close, assert_settles

import jaxstable as js

X = jnp.arange(1.0, 4.0)
SHIFT = 0


@pytest.fixture
def tokenizer_class():
    class Tokenizer:
        def __init__(self, size):
            self.size, self.words, self.lock, self.tables = size, iter(()), threading.Condition(), {}

        def count(self):
            return self.size + len(list(self.words)) + SHIFT

    return Tokenizer


def scale(x, tokenizer):
    return x * tokenizer.count()


@pytest.mark.parametrize("key", [lambda each: each.size, lambda each: {"sizes": [each.size]}])
def test_instances_with_one_key_share_an_entry(wrap, tokenizer_class, key):
    js.key_by(tokenizer_class, key)
    subclass, fast = type("Subclass", (tokenizer_class,), {}), wrap(scale)
    for cls in (tokenizer_class, subclass):
        assert_settles(lambda n: fast(X, cls(n)), lambda n: X * n, [5, 7, 5, 7], warm_up=2, untraced="scale")


def test_without_a_key_instances_are_compared_by_identity_and_not_kept_alive(tokenizer_class):
    js.key_by(tokenizer_class)
    first = tokenizer_class(5)
    assert_settles(lambda x: js.stable_jit(scale)(x, first), lambda x: 5 * x, [X, X + 1], untraced="scale")
    assert_close(js.stable_jit(scale)(X, tokenizer_class(7)), 7 * X)
    reference, first = weakref.ref(first), None
    gc.collect()
    assert reference() is None


def test_a_branch_beside_a_keyed_object_is_merged(tokenizer_class):
    js.key_by(tokenizer_class)
    tokenizer = tokenizer_class(5)

    def signed(x):
        return scale(x, tokenizer) if x[0] > 0 else x

    assert_settles(js.cond_dispatch(signed), signed, [X, -X], untraced="signed")


def test_the_globals_of_its_methods_are_still_guarded(tokenizer_class, monkeypatch):
    js.key_by(tokenizer_class, lambda each: each.size)
    js.stable_jit(scale)(X, tokenizer_class(5))
    monkeypatch.setitem(globals(), "SHIFT", 1)
    assert_close(js.stable_jit(scale)(X, tokenizer_class(5)), 6 * X)


def test_a_new_key_replaces_the_old_one(tokenizer_class):
    js.key_by(tokenizer_class)
    tokenizer = tokenizer_class(5)
    js.stable_jit(scale)(X, tokenizer)
    js.key_by(tokenizer_class, lambda each: each.size)
    tokenizer.size = 7
    assert_close(js.stable_jit(scale)(X, tokenizer), 7 * X)


def test_a_write_inside_it_is_refused(wrap_whole, tokenizer_class):
    js.key_by(tokenizer_class)
    tokenizer = tokenizer_class(5)

    def remember(x):
        tokenizer.tables["last"] = x + 1

    with pytest.raises(js.ControlFlowError, match=r"`tokenizer`.*key_by\(Tokenizer\)"):
        wrap_whole(remember)(X)
    assert tokenizer.tables == {}


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        ((threading.Event(),), TypeError, "takes a class"),
        ((dict,), ValueError, "Key the class of the object that holds it"),
        ((threading.Event, "size"), TypeError, "must be a function"),
    ],
)
def test_bad_arguments_name_the_line(arguments, error, words):
    with pytest.raises(error, match=rf"test_keys.py:\d+: .*{words}"):
        js.key_by(*arguments)
