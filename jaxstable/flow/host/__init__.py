"""Host steps: a function that cannot be one program runs as Python, and its array work as compiled pieces.

steps, operands, flatten   its source as a list of single operations, in the order in which Python does them
form                       the function that runs those steps, and asks a site before each whether a piece can
planning                   how far a piece may reach, judged from the source and the variables
excerpts                   the function for such a run of steps
pieces, exactness          its cache, and what it takes to trust its trace
packing                    how its Python floats reach the device
sites                      the pieces that start at one step, each shorter than the one that failed before it
running                    what a wrapper keeps of all that
mesh, blocks, eager        the same inside `stable_shard_map`
"""
