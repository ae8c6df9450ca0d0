"""Internal: the binaries that a table's bundles bring along. They are data: reading one runs nothing."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import Binary
from tunekit.kernels.family import Config, Variant
from tunekit.problem import Problem

MANIFEST, FORMAT, VERSION = "bundle.json", "tunekit-bundle", 1


class Default(NamedTuple):
    """A config that was built for a problem which has no entry, and which PyTorch has no fused kernel for."""

    arch: str
    problem: Problem
    family: str
    config: Config


class BundledBinaries:
    def __init__(self, table_files: Iterable[Path]) -> None:
        self.folders = [file.parent for file in table_files if (file.parent / MANIFEST).exists()]
        self.defaults = [default for folder in self.folders for default in _read_manifest(folder / MANIFEST)]

    def binary(self, variant: Variant) -> Binary | None:
        """One built from other templates has another hash, so it is not found."""
        for folder in self.folders:
            path = binary_path(folder, variant)
            try:
                return Binary.from_bytes(path.read_bytes())
            except OSError:
                continue
            except ValueError as error:
                warnings.warn(f"ignoring the damaged binary {path}: {error}", stacklevel=2)
        return None


def binary_path(folder: Path, variant: Variant) -> Path:
    return folder / "binaries" / f"{variant.source_hash}.bin"


def manifest(defaults: Iterable[Default]) -> bytes:
    rows = [default._asdict() | {"problem": default.problem.flags()} for default in defaults]
    return json.dumps({"format": FORMAT, "version": VERSION, "defaults": rows}, indent=1).encode() + b"\n"


def _read_manifest(path: Path) -> list[Default]:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError(f'its "format" is not "{FORMAT}"')
        if document["version"] > VERSION:
            raise ValueError(f"its version, {document['version']}, is newer than this tunekit reads ({VERSION})")
        return [
            Default(str(row["arch"]), Problem.of(**row["problem"]), str(row["family"]), _config(row["config"]))
            for row in document["defaults"]
        ]
    except KeyError as error:
        raise TunekitError(f"cannot read {path}: the field {error} is missing") from None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise TunekitError(f"cannot read {path}: {error}") from None


def _config(knobs: object) -> Config:
    if not isinstance(knobs, dict) or not all(isinstance(value, int | str) for value in knobs.values()):
        raise ValueError("a config must give each knob a whole number, a boolean or a word")
    return knobs
