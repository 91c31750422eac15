"""A small attention model generates text one token at a time, with a cache object for its keys and values.

The tokens are a Python list, and each word is printed as it comes. The model runs as compiled pieces in between.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import cond_dispatch, watch

WORDS = ["<end>", "the", "a", "cat", "dog", "bird", "sees", "hears", "follows", "small", "quick", "and"]
END, WIDTH, LAYERS, CONTEXT = 0, 16, 2, 32


class Cache:
    """The keys and values that one layer has seen so far."""

    def __init__(self):
        self.keys = jnp.zeros((CONTEXT, WIDTH))
        self.values = jnp.zeros((CONTEXT, WIDTH))
        self.length = 0

    def add(self, key, value):
        self.keys = self.keys.at[self.length].set(key)
        self.values = self.values.at[self.length].set(value)
        self.length += 1

    def attend(self, query):
        scores = jnp.where(jnp.arange(CONTEXT) < self.length, self.keys @ query / WIDTH**0.5, -jnp.inf)
        return jax.nn.softmax(scores) @ self.values


class Model:
    """Its weights are random, so it talks nonsense."""

    def __init__(self, seed):
        generator = np.random.default_rng(seed)

        def matrix(rows, columns):
            return jax.device_put((generator.normal(size=(rows, columns)) / rows**0.5).astype("float32"))

        self.embedding, self.head = matrix(len(WORDS), WIDTH), matrix(WIDTH, len(WORDS))
        self.layers = [(matrix(WIDTH, 3 * WIDTH), matrix(WIDTH, WIDTH)) for _ in range(LAYERS)]

    def __call__(self, token, caches):
        x = self.embedding[token]
        for (projection, mixer), cache in zip(self.layers, caches):
            query, key, value = jnp.split(x @ projection, 3)
            cache.add(key, value)
            x = x + jnp.tanh(cache.attend(query) @ mixer)
        return x @ self.head


@cond_dispatch
def generate(model, prompt, key, temperature=0.8):
    """Returns the tokens of the prompt and of what follows it, up to the end token or a full cache."""
    caches, tokens = [Cache() for _ in model.layers], []
    for word in prompt.split():
        print(word, end=" ")
        tokens.append(WORDS.index(word))
        logits = model(tokens[-1], caches)
    while len(tokens) < CONTEXT:
        key, draw = jax.random.split(key)
        token = int(jax.random.categorical(draw, logits / temperature))
        if token == END:
            break
        print(WORDS[token], end=" ", flush=True)
        tokens.append(token)
        logits = model(token, caches)
    print()
    return tokens


if __name__ == "__main__":
    model = Model(seed=0)
    for seed, prompt in enumerate(["the cat", "a small dog", "the quick bird sees", "a cat and the dog"]):
        key = jax.random.key(seed)
        with watch() as report:
            tokens = generate(model, prompt, key)
        print(f"{len(tokens)} tokens, {report.compiles} compiles\n")
    print(generate.explain())
