"""Renews a table after an edit that left its kernels alone: python benchmarks/renew_table.py REVISION [TABLE]

REVISION is the commit that the table was measured on, and TABLE defaults to the shipped one. Each stale config is
built from that commit and from the working tree. Where the machine code and the entry's launch are the same, the
measurement stands, and gets the new hash. It needs no GPU. It exits with 1 if some must be measured again.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.build.cache import build
from tunekit.kernels.build.cubin import machine_code_hash
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.kernels.target import for_arch
from tunekit.paths import SHIPPED, write_atomically
from tunekit.table import TABLE_FILE, Choice, Entry, Table, dumps, load_table

ROOT = Path(__file__).resolve().parents[1]
Place = tuple[int, int]  # of an entry in the table, and of a config among its leaders
Kernel = list[str]  # what was run: the source hash, the compiler, the machine code's hash and the launch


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


def kernels(table: Table, places: list[Place]) -> list[Kernel | None]:
    """As the tunekit that this process has imported builds them. None for one that it cannot."""

    def kernel(place: Place) -> Kernel | None:
        entry = table.entries[place[0]]
        if not (variant := variant_of(entry, entry.leaders[place[1]])):
            return None
        try:
            binary = build(variant)
        except BuildError:
            return None
        launch = variant.family.launch(variant, binary, Call.typical(entry.problem))
        return [variant.source_hash, binary.compiler, machine_code_hash(binary), repr(launch)]

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(kernel, places))


def kernels_of_tree(tree: Path, path: Path, places: list[Place]) -> list[Kernel | None]:
    command = [sys.executable, __file__, "--kernels", str(path)]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    done = subprocess.run(command, input=json.dumps(places), stdout=subprocess.PIPE, env=environment, text=True)
    if done.returncode:
        sys.exit("the kernels of that revision could not be built")
    return json.loads(done.stdout)


def renew(path: Path, measured_on: Path) -> tuple[int, int]:
    """Rewrites the table. Returns how many configs were stale, and how many of them are renewed."""
    table = load_table(path)
    places = list(stale_places(table))
    leaders = [list(entry.leaders) for entry in table]
    renewed = 0
    pairs = zip(kernels_of_tree(measured_on, path, places), kernels(table, places), strict=True)
    for (row, rank), (then, now) in zip(places, pairs, strict=True):
        choice = leaders[row][rank]
        if then and now and then[:2] == [choice.source_hash, choice.compiler] and then[1:] == now[1:]:
            leaders[row][rank] = replace(choice, source_hash=now[0])
            renewed += 1
    entries = [replace(winner, runners_up=tuple(others)) for winner, *others in leaders]
    write_atomically(path, dumps(Table(entries, unknown=table.unknown)))
    return len(places), renewed


def main(revision: str, path: str = str(SHIPPED / TABLE_FILE)) -> None:
    if revision == "--kernels":
        print(json.dumps(kernels(load_table(path), json.load(sys.stdin))))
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
