"""Greedy decoding with a transformer of five million parameters, which hands over each token as it comes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

LAYERS, WIDTH, HEADS, VOCABULARY, CONTEXT = 4, 256, 4, 8192, 64
END = 0


def random_weights():
    generator = np.random.default_rng(0)

    def matrix(rows, columns):
        return jax.device_put(generator.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5))

    shapes = {"qkv": (WIDTH, 3 * WIDTH), "mix": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layers = [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(LAYERS)]
    return {"tokens": matrix(VOCABULARY, WIDTH), "positions": matrix(CONTEXT, WIDTH), "layers": layers}


def empty_cache():
    return [jnp.zeros((2, CONTEXT, HEADS, WIDTH // HEADS)) for _ in range(LAYERS)]


def forward(weights, cache, token, position):
    """The scores of the next token, and the cache with this token's keys and values."""
    x, new_cache = weights["tokens"][token] + weights["positions"][position], []
    for layer, seen in zip(weights["layers"], cache):
        projected = (jax.nn.standardize(x) @ layer["qkv"]).reshape(3, HEADS, -1)
        seen = seen.at[:, position].set(projected[1:])
        affinity = jnp.einsum("hd,thd->ht", projected[0], seen[0]) / (WIDTH // HEADS) ** 0.5
        attention = jax.nn.softmax(affinity, where=jnp.arange(CONTEXT) <= position)
        x = x + jnp.einsum("ht,thd->hd", attention, seen[1]).reshape(-1) @ layer["mix"]
        x = x + jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
        new_cache.append(seen)
    return weights["tokens"] @ jax.nn.standardize(x), new_cache


class Decoder:
    def __init__(self, weights):
        self.weights, self.cache, self.position = weights, empty_cache(), 0

    def __call__(self, token):
        scores, self.cache = forward(self.weights, self.cache, token, self.position)
        self.position += 1
        return scores


def decoding(decorate):
    """A model object with a cache, and a list of Python ints. The expert's step donates the cache."""

    @decorate
    def generate(weights, token, on_token):
        decoder = Decoder(weights)
        while token != END and decoder.position < CONTEXT:
            token = int(decoder(token).argmax())
            on_token(token)

    @functools.partial(jax.jit, donate_argnums=1)
    def step(weights, cache, token, position):
        scores, cache = forward(weights, cache, token, position)
        return scores.argmax(), cache

    def by_hand(weights, token, on_token):
        cache, position = empty_cache(), 0
        while token != END and position < CONTEXT:
            best, cache = step(weights, cache, token, position)
            token, position = int(best), position + 1
            on_token(token)

    def collect(decode):
        tokens = []
        decode(weights, 1, tokens.append)
        return tokens

    weights = random_weights()
    return lambda: collect(generate), lambda: collect(by_hand)
