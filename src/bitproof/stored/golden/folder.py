"""Finds out what kind of golden files a folder holds."""

from pathlib import Path

from bitproof.errors import BadInput
from bitproof.stored.golden.dumps import Dump, read_dumps
from bitproof.stored.golden.manifest import WrongChecksum, read_vectors
from bitproof.stored.golden.vectors import Vector

Golden = Vector | Dump | WrongChecksum


def read_golden(folder: Path) -> list[Golden]:
    """The result is never empty: a folder with nothing to compare is an error."""
    try:
        if not folder.is_dir():
            raise BadInput(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")
        files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    except OSError as error:
        raise BadInput(f"cannot read {folder}: {error.strerror}") from error
    manifest = folder / "manifest.json"
    found: list[Golden] = [*read_dumps([file for file in files if file.suffix == ".pt"])]
    if manifest in files:
        found += read_vectors(manifest)
    elif any(file.suffix == ".safetensors" for file in files):
        raise BadInput(f"{folder} is partial: manifest.json is missing")
    if not found:
        raise BadInput(f"{folder} holds no manifest.json and no Transformer Engine dumps (*.pt)")
    return found
