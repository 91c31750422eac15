"""Python control flow on traced values: merged where it is safe, replayed where it is not.

The stages, in the order in which a function meets them:

    rewrite/    turns its arms and loop bodies into nested functions
    runtime/    is what the rewritten code calls
    numbers/    stands for Python's and NumPy's numbers, where they depend on traced values
    regions/    traces each path through a piece of code, and merges what the paths leave behind
    lowering/   joins the jaxprs of those paths into conds and loops
    cutting/    cuts a finished program at its conds, where one executable will not do
    host/       runs a function that cannot be one program as Python, with compiled pieces between its host steps

`transform` and `staging` connect them to the cache. `routing` chooses between one program (`whole`) and the host.
The other modules here hold what all stages share.
"""
