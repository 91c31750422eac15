"""`install()`: JAX's own transforms, with JAX's own meaning, but without their needless compiles."""
