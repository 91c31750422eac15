"""Python control flow on traced values: merged where it is safe, replayed where it is not.

The stages, in the order in which a function meets them:

    rewrite/    turns its arms and loop bodies into nested functions
    runtime/    is what the rewritten code calls
    regions/    traces each path through a piece of code, and merges what the paths leave behind
    lowering/   joins the jaxprs of those paths into conds and loops
    host/       cuts a finished program at its conds, where one executable will not do

`transform` and `staging` connect them to the cache. The other modules here hold what all stages share.
"""
