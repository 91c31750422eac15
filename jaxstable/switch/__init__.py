"""`install()`: JAX's own transforms, with JAX's own meaning, but without their needless compiles.

install, replacements, jitted    the names that are swapped, and what stands in for them
calls, known                     tell calls apart by JAX's own key, and run them
first_trace, as_jax, sharing     trace where JAX would, and share the program, and if possible the trace
reading, state                   what a call reads, and the watch over it
warm                             the same across processes, through the disk cache
changes, following, inner        what happens when that changes after all. `notices` tells the user
"""
