"""Limits and switches. They are read from the environment on a miss, so a hit never pays for them."""

import os
import time

IMPORTED_AT = time.time()
_chosen_cache_dir: str | None = None  # by `set_cache_dir`. Empty if that has turned it off


def _limit(name: str, default: int) -> int:
    text = os.environ.get(name)
    if not text:
        return default
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{name} must be a positive whole number, not {text!r}. Unset it to get {default}.")
    return int(text)


def max_per_function() -> int:
    return _limit("JAXSTABLE_MAX_PER_FUNCTION", 256)


def max_total() -> int:
    return _limit("JAXSTABLE_MAX_TOTAL", 4096)


def max_walk() -> int:
    return _limit("JAXSTABLE_MAX_WALK", 10_000)


def verify() -> bool:
    return os.environ.get("JAXSTABLE_VERIFY", "").lower() not in ("", "0", "false", "no", "off")


def max_cache_bytes() -> int:
    return _limit("JAXSTABLE_MAX_CACHE_MB", 2048) << 20


def cache_dir() -> str | None:
    return (os.environ.get("JAXSTABLE_CACHE_DIR") if _chosen_cache_dir is None else _chosen_cache_dir) or None


def choose_cache_dir(path: str | None) -> None:
    global _chosen_cache_dir
    _chosen_cache_dir = path or ""
