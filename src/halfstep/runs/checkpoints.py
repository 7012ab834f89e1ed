"""The checkpoints of a run as files: what marks one complete and sound, and how one appears and goes.

A checkpoint is written under a hidden name and becomes `step-N` by one rename. Its manifest lists the SHA-256 of
every file, and carries one of its own.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfstep.errors import InputError
from halfstep.runs.folder import sync_folder, write_atomically, writing
from halfstep.runs.progress import say

FORMAT = 1
MANIFEST, WEIGHTS, OPTIMIZER = "checkpoint.json", "weights.safetensors", "optimizer.safetensors"
_NAME = re.compile(r"step-(\d+)")
_HIDDEN = ".incomplete-"


class _DamageError(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.manifest["step"])


def list_checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    try:
        names = [match for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))]
    except OSError as error:
        # A folder that cannot be listed must not pass for an empty one, or the run would start again from nothing.
        if os.path.lexists(folder):
            raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
        return []
    return [folder / match[0] for match in sorted(names, key=lambda match: -int(match[1]))]


def newest_sound(paths: list[Path], verify: tuple[str, ...], tell: Callable[[str], None] = say) -> Checkpoint:
    """The first of `paths` whose manifest, and whose files named in `verify`, are as they were written."""
    problems = []
    for path in paths:
        try:
            checkpoint = _read(path, verify)
        except _DamageError as damage:
            problems.append(f"{path} is damaged: {damage}.")
        else:
            for problem in problems:
                tell(f"{problem} Falling back to {path.name}.")
            return checkpoint
    raise InputError(f"No checkpoint can be used. {' '.join(problems)} Restore one, or start anew in another run.dir.")


def _read(path: Path, verify: tuple[str, ...]) -> Checkpoint:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if not isinstance(manifest, dict):
            raise _DamageError(f"{MANIFEST} is no manifest")
        # Before the checksum, whose rule a later format may change.
        if isinstance(manifest.get("format"), int) and manifest["format"] > FORMAT:
            raise InputError(
                f"{path} has format {manifest['format']}, and this version of Halfstep reads up to {FORMAT}. "
                "Upgrade Halfstep."
            )
        if manifest.pop("sha256", None) != _digest(manifest):
            raise _DamageError(f"{MANIFEST} does not match its checksum")
        for name in verify:
            with (path / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != manifest["files"][name]:
                    raise _DamageError(f"{name} does not match its checksum")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise _DamageError(f"{Path(error.filename).name} is missing") from None
    except OSError as error:  # no sign of damage, so no reason to give up its steps
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise _DamageError(f"{MANIFEST} is not valid JSON") from None
    return Checkpoint(path, manifest)


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def publish(folder: Path, manifest: Mapping[str, Any], write_files: Callable[[Path], dict[str, str]]) -> None:
    """`write_files` fills a folder and returns each file's SHA-256. A failure leaves `folder` as it was."""
    final = folder / f"step-{manifest['step']}"
    partial = folder / f"{_HIDDEN}{manifest['step']}"
    try:
        with writing(final):
            partial.mkdir(parents=True)
            content = {"format": FORMAT, **manifest, "files": write_files(partial)}
            write_atomically(partial / MANIFEST, json.dumps({**content, "sha256": _digest(content)}, indent=2) + "\n")
            partial.rename(final)
            sync_folder(folder)  # before an older one is deleted
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def rotate(folder: Path, keep: int) -> None:
    for path in list_checkpoints(folder)[keep:]:
        with writing(path):
            hidden = path.rename(folder / f"{_HIDDEN}{path.name}")
            hidden.unlink() if hidden.is_symlink() else shutil.rmtree(hidden)


def tidy(folder: Path, resume_step: int) -> Iterator[str]:
    """Deletes what a kill left half done, and moves aside the damaged checkpoints that the run will pass again."""
    with writing(folder):
        for path in folder.glob(f"{_HIDDEN}*"):
            shutil.rmtree(path)
        for path in list_checkpoints(folder):
            if int(path.name.removeprefix("step-")) > resume_step:
                target = folder / f"damaged-{path.name}"
                shutil.rmtree(target, ignore_errors=True)
                yield f"{path.name} is kept as {path.rename(target)}; delete it when you like."


def check_space(folder: Path, size: int, saves: int, keep: int) -> None:
    """A new checkpoint is complete before an old one goes, so one more than `keep` must fit."""
    if folder.exists() and not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {folder}: Permission denied.")
    count = min(saves, max(keep + 1 - len(list_checkpoints(folder)), 1))
    free = shutil.disk_usage(folder if folder.exists() else folder.parent).free
    if count * size > free:
        raise InputError(
            f"{folder} needs {count * size / 2**30:.2f} GiB for {count} more checkpoints, and its disk has "
            f"{free / 2**30:.2f} GiB free. Free some space, lower checkpoint.keep, or choose another run.dir."
        )
