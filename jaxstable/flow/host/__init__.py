"""The two ways in which the host takes part in a call.

A finished program can be cut at its conds, by `segments`, and run by `executor`.

A function that cannot be one program takes host steps: it runs as Python, and its array work as compiled pieces.

    steps, flatten   its source as a list of single operations, in the order in which Python does them
    form             the function that runs those steps, and asks a site before each whether a piece can
    planning         how far a piece may reach, judged from the source and the variables
    excerpts         the function for such a run of steps
    pieces           its cache, and what it takes to trust its trace
    sites            the pieces that start at one step, each shorter than the one that failed before it
    running, blocks  what a wrapper keeps of all that, on one device and on a mesh
"""
