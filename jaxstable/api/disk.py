"""`set_cache_dir`."""

import os

from jaxstable import origins, settings


def set_cache_dir(path: str | os.PathLike[str] | None) -> None:
    """Keep compiled programs in this folder, so that a later process neither traces nor compiles them.

    It takes the place of the environment variable `JAXSTABLE_CACHE_DIR`. What is stored there is run as code, so the
    folder is made private, and one that anybody can write to is refused with a `ValueError`.

    Args:
        path: The folder, which is made if need be. None turns the disk cache off, which is the default.
    """
    if path is None:
        settings.choose_cache_dir(None)
        return
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str) or not text:
        raise TypeError(f"{origins.user_site()}: set_cache_dir takes the path of a folder, or None, not {path!r:.80}.")
    from jaxstable.cache.disk import folder

    whole = os.path.abspath(os.path.expanduser(text))
    try:
        folder.use(whole)
    except ValueError as refusal:
        raise ValueError(f"{origins.user_site()}: {refusal}") from None
    settings.choose_cache_dir(whole)
