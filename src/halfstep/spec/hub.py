"""Finds the folder behind a local path or a Hugging Face Hub id."""

import re
from collections.abc import Sequence
from pathlib import Path

from halfstep.errors import InputError, did_you_mean

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def fetch(source: str, patterns: Sequence[str], key: str, known: Sequence[str] = ()) -> Path:
    """The folder itself, or a download of the Hub files that match `patterns`.

    `key` is what the user set, and `known` the built-in names that they may have misspelt.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise InputError(f"{key}: {source} is a file; give the folder that holds it.")
    hint = did_you_mean(source, known)
    if not _HUB_ID.fullmatch(source) or (hint and "/" not in source):
        raise InputError(f"{key}: {source} is not a folder or a known name.{hint}")

    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(patterns)))
    except Exception as error:  # The Hub client's errors, and those of its transports, share no other base.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"{key}: {source} is not a folder, and the Hub did not give it: {reason}") from error
