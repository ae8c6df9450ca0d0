"""The binaries that a table's bundles bring along. They are data: reading one runs nothing."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import Binary, read_binary
from tunekit.kernels.build.identity import family_hash, switches
from tunekit.kernels.family import Config, Variant
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.problem import Problem
from tunekit.table.fields import read_fields
from tunekit.table.format import read_document
from tunekit.table.stored import NEWEST_VERSION, UnknownFeatureError, problem_to_json, warn_of_skipped
from tunekit.user_files import read_limited

MANIFEST, FORMAT = "bundle.json", "tunekit-bundle"
MAX_BYTES = 64 * 2**20  # of a manifest


class Default(NamedTuple):
    """A config that was built for a problem which has no entry, and which PyTorch has no fused kernel for."""

    arch: str
    problem: Problem
    family: str
    config: Config


class Source(NamedTuple):
    """A `family_hash` among a bundle's binaries, and what it is of."""

    family: str
    arch: str
    switches: dict[str, bool]
    hash: str


class Manifest(NamedTuple):
    defaults: list[Default]
    built_from: list[Source] | None  # the first release wrote none


class BundledBinaries:
    def __init__(self, table_files: Iterable[Path]) -> None:
        folders = [file.parent for file in table_files if (file.parent / MANIFEST).exists()]
        self._manifests = {folder: _read_manifest(folder / MANIFEST) for folder in folders}
        self.defaults = [default for manifest in self._manifests.values() for default in manifest.defaults]

    def binary(self, variant: Variant) -> Binary | None:
        """One built from other templates has another hash, so it is not found."""
        found = (read_binary(binary_path(folder, variant), variant.source_hash) for folder in self._manifests)
        return next(filter(None, found), None)

    def holds(self, variant: Variant) -> bool:
        return any(binary_path(folder, variant).exists() for folder in self._manifests)

    def outdated(self) -> list[Path]:
        """The bundles with binaries that this release's templates, flags or planners no longer ask for."""
        return [folder for folder, manifest in self._manifests.items() if not _is_current(manifest)]


def binary_path(folder: Path, variant: Variant) -> Path:
    return folder / "binaries" / f"{variant.source_hash}.bin"


def manifest_bytes(defaults: Sequence[Default], variants: Iterable[Variant]) -> bytes:
    sources = {source.hash: source for source in map(_source_of, variants)}
    document = {
        "format": FORMAT,
        "version": NEWEST_VERSION,
        "built_from": [sources[each]._asdict() for each in sorted(sources)],
        "defaults": [default._asdict() | {"problem": problem_to_json(default.problem)} for default in defaults],
    }
    data = json.dumps(document, indent=1).encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise TunekitError(f"{MANIFEST} would be larger than {MAX_BYTES >> 20} MB: export fewer shapes")
    return data


def _source_of(variant: Variant) -> Source:
    family, arch, chosen = variant.family, variant.target.arch, switches(variant)
    return Source(family.name, arch, chosen, family_hash(family, arch, chosen))


def _is_current(manifest: Manifest) -> bool:
    if manifest.built_from is None:
        return False
    ours = [source for source in manifest.built_from if source.family in BUILT_IN]
    return all(family_hash(built_in(name), arch, chosen) == then for name, arch, chosen, then in ours)


def _read_manifest(path: Path) -> Manifest:
    document = read_document(read_limited(path, MAX_BYTES, "bundle's manifest"), FORMAT, path)
    try:
        built_from = None
        if "built_from" in document:
            built_from = [
                Source(str(row["family"]), str(row["arch"]), dict(row.get("switches", {})), str(row["hash"]))
                for row in document["built_from"]
            ]
        return Manifest(_defaults(document["defaults"], path), built_from)
    except KeyError as error:
        raise TunekitError(f"cannot read {path}: the field {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise TunekitError(f"cannot read {path}: {error}") from None


def _defaults(rows: Iterable[Any], path: Path) -> list[Default]:
    defaults, unknown = [], set()
    for row in rows:
        try:
            defaults.append(Default(**read_fields(Default, row)))
        except UnknownFeatureError as error:
            unknown.add(error.feature)
    warn_of_skipped(f"{path}: skipping the shapes", unknown)
    return defaults
