"""Renews a table after an edit that left its kernels alone: python scripts/renew_table.py REVISION [TABLE]

REVISION is the commit that the table was measured on or last renewed in, and TABLE defaults to the shipped one. Each
stale config is rendered from that commit and from the working tree, and compiled only if the two sources differ. Where
the code and the entry's launch are the same, the measurement stands, and gets the new hash. It needs no GPU.
It exits with 1 if some must be measured again.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.build.cache import build
from tunekit.kernels.build.compilers import options
from tunekit.kernels.build.cubin import sections_of
from tunekit.kernels.build.identity import tokens
from tunekit.kernels.build.render import render
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.kernels.target import for_arch
from tunekit.paths import SHIPPED, write_atomically
from tunekit.table import TABLE_FILE, Choice, Entry, Table, dumps, load_table

ROOT = Path(__file__).resolve().parents[1]
Place = tuple[int, int]  # of an entry in the table, and of a config among its leaders
SomeChoice = TypeVar("SomeChoice", bound=Choice)


class Kernel(NamedTuple):
    """What a config runs."""

    source_hash: str
    code: str  # a digest of the source and flags, or of the machine code
    launch: str
    compiler: str | None  # None if it was not compiled


def variant_of(entry: Entry, choice: Choice) -> Variant | None:
    try:
        family, target = built_in(choice.family), for_arch(entry.arch)._replace(sms=entry.sms)
        config = family.complete(choice.config)
    except TunekitError:
        return None
    spec = entry.problem.spec
    return None if family.why_not(spec, config, target) else Variant(family, spec, config, target)


def stale_places(table: Table) -> Iterator[Place]:
    for row, entry in enumerate(table):
        for rank, choice in enumerate(entry.leaders):
            if choice.family in BUILT_IN and choice.source_hash and entry.arch.startswith("sm_"):
                variant = variant_of(entry, choice)
                if variant is None or variant.source_hash != choice.source_hash:
                    yield row, rank


def rendered(variant: Variant) -> tuple[Binary, str]:
    """A stand-in for the binary, and a digest of all that the compiler would be given."""
    family = variant.family
    given = [tokens(render(variant), family.language), options(family, variant.target.arch)]
    stand_in = Binary({}, "", shared_bytes=variant.constants.get("shared_bytes", 0))
    return stand_in, hashlib.sha256(json.dumps(given).encode()).hexdigest()


def machine_code_hash(binary: Binary) -> str:
    """Equal for two binaries that run the same instructions. Data is left out: NVRTC emits every unused constant."""
    digest = hashlib.sha256()
    for kernel, cubin in sorted(binary.cubins.items()):
        digest.update(kernel.encode())
        for name, contents in sorted(sections_of(cubin).items()):
            if name.startswith(".text."):
                digest.update(name.encode() + contents)
    return digest.hexdigest()


def compiled(variant: Variant) -> tuple[Binary, str]:
    binary = build(variant)
    return binary, machine_code_hash(binary)


def kernels(table: Table, places: list[Place], compile: bool) -> list[Kernel | None]:
    """As the tunekit that this process has imported makes them. None for one that it cannot."""

    def code_of(variant: Variant) -> tuple[Binary, str] | None:
        try:
            return compiled(variant) if compile else rendered(variant)
        except BuildError:
            return None

    def kernel(entry: Entry, variant: Variant | None) -> Kernel | None:
        if variant is None or not (made := codes[variant.source_hash]):
            return None
        binary, code = made
        launch = variant.family.launch(variant, binary, Call.typical(entry.problem))
        return Kernel(variant.source_hash, code, repr(launch), binary.compiler or None)

    entries = [table.entries[row] for row, _ in places]
    variants = [variant_of(entry, entry.leaders[rank]) for entry, (_, rank) in zip(entries, places, strict=True)]
    distinct = {variant.source_hash: variant for variant in variants if variant}
    with ThreadPoolExecutor(os.cpu_count() if compile else 1) as threads:
        codes = dict(zip(distinct, threads.map(code_of, distinct.values()), strict=True))
    return list(map(kernel, entries, variants))


def kernels_of_tree(tree: Path, path: Path, places: list[Place], compile: bool) -> list[Kernel | None]:
    command = [sys.executable, __file__, "--kernels", str(path)]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    request = json.dumps([places, compile])
    done = subprocess.run(command, input=request, stdout=subprocess.PIPE, env=environment, text=True)
    if done.returncode:
        sys.exit("the kernels of that revision could not be made")
    return [Kernel(*kernel) if kernel else None for kernel in json.loads(done.stdout)]


def standing(path: Path, measured_on: Path, places: list[Place], compile: bool) -> tuple[dict[Place, str], list[Place]]:
    """The new hashes of the configs whose measurement stands, and the places of those whose code differs."""
    table = load_table(path)
    hashes, differing = {}, []
    earlier = kernels_of_tree(measured_on, path, places, compile)
    for (row, rank), then, now in zip(places, earlier, kernels(table, places, compile), strict=True):
        choice = table.entries[row].leaders[rank]
        if not (then and now) or then.source_hash != choice.source_hash or then.compiler not in (None, choice.compiler):
            continue
        if then.code != now.code:
            differing.append((row, rank))
        elif then.launch == now.launch:
            hashes[row, rank] = now.source_hash
    return hashes, differing


def renew(path: Path, measured_on: Path) -> tuple[int, int]:
    """Rewrites the table. Returns how many configs were stale, and how many of them are renewed."""
    table = load_table(path)
    places = list(stale_places(table))
    hashes, differing = standing(path, measured_on, places, compile=False)
    if differing:
        print(f"compiling {len(differing)} configs whose source differs", flush=True)
        hashes |= standing(path, measured_on, differing, compile=True)[0]

    def renewed(choice: SomeChoice, place: Place) -> SomeChoice:
        return replace(choice, source_hash=hashes.get(place, choice.source_hash))

    entries = []
    for row, entry in enumerate(table):
        runners_up = tuple(renewed(choice, (row, rank)) for rank, choice in enumerate(entry.runners_up, 1))
        entries.append(replace(renewed(entry, (row, 0)), runners_up=runners_up))
    write_atomically(path, dumps(Table(entries, unknown=table.unknown)))
    return len(places), len(hashes)


def main(revision: str, path: str = str(SHIPPED / TABLE_FILE)) -> None:
    if revision == "--kernels":
        print(json.dumps(kernels(load_table(path), *json.load(sys.stdin))))
        return
    with tempfile.TemporaryDirectory() as tree:
        archive = subprocess.run(["git", "-C", ROOT, "archive", revision], stdout=subprocess.PIPE)
        if archive.returncode:
            sys.exit(2)
        subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
        stale, renewed = renew(Path(path), Path(tree))
    print(f"{renewed} of {stale} stale configs are renewed; {stale - renewed} must be measured again")
    sys.exit(renewed < stale)


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
