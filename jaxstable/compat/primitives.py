"""The names of JAX's primitives, alone and by what they do."""

JIT = "jit"
COND = "cond"
WHILE = "while"
SCAN = "scan"
CHECKPOINT = "remat2"
SHARD_MAP = "shard_map"
LINEAR_SOLVE = "custom_linear_solve"
CUSTOM_JVP = "custom_jvp_call"
CUSTOM_VJP = "custom_vjp_call"
CUSTOM_VMAP = "custom_vmap_call"
PURE_CALLBACK = "pure_callback"
CLAMP = "clamp"
CONVERT = "convert_element_type"
GATHER = "gather"
INTEGER_POWER = "integer_pow"
MULTIPLY = "mul"
REDUCE = "reduce"
ROUND = "round"
SELECT = "select_n"
NEW_REF = "new_ref"
PERMUTE = "ppermute"
VARY = "pvary"
EXACT = "jaxstable_exact"  # our own, for Python's arithmetic

CALLBACKS = frozenset({PURE_CALLBACK, "io_callback", "debug_callback"})
# These may hold the jaxpr of a function of the user's, which JAX has cached by identity.
REDUCTIONS = frozenset({REDUCE, "reduce_window", "scatter"})
MOVE_DATA = frozenset({"convert_element_type", "broadcast_in_dim", "reshape", VARY, "stage", "reshard"})
# No operator or builtin of Python makes these, so what comes out of one is an array in eager Python too.
ONLY_FOR_ARRAYS = frozenset({"cos", "sin", "tanh", "exp", "log", "log1p", "sqrt", "rsqrt", "logistic", "random_seed"})
NEVER_NEGATIVE = frozenset({"abs", "square", "exp", "sqrt", "logistic"})
# What these make of floats that are not negative is not negative either.
KEEP_SIGN = frozenset({
    "add", MULTIPLY, "max", "min", "reduce_sum", "reduce_max", "reduce_min", "convert_element_type", "reshape",
    "squeeze",
})  # fmt: skip
ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "convert_element_type": "cast"}  # by NumPy's names
REF_LIFETIME = frozenset({NEW_REF, "empty_ref", "free_ref", "accum_grad_in_ref"})
# These name a mesh axis, but no device waits for another.
NAME_AN_AXIS_LOCALLY = frozenset({VARY, "axis_index", "reduced_vary_cast", "vary_unreduced_cast"})
# Too cheap to branch around, when they only compute a condition.
CHEAP = frozenset({
    "lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "xor", "add", "sub", "mul", "neg", "abs", "max", "min",
    "select_n", "convert_element_type", "is_finite", "reshape", "squeeze", "slice", "broadcast_in_dim", VARY,
    "reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and", "stage", EXACT,
})  # fmt: skip
# Along an Auto mesh axis, the compiler does these by permutes.
SHIFTS = frozenset({
    "concatenate", "conv_general_dilated", "dynamic_slice", "dynamic_update_slice", "pad", "reduce_window",
    "reduce_window_max", "reduce_window_min", "reduce_window_sum", "reshape", "rev", "slice", "split",
})  # fmt: skip
