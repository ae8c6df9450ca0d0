"""Internal: `tunekit bench`."""

import math
import statistics
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunekit.cli.options import ProblemFlags, TableOption, problem_flags
from tunekit.errors import TunekitError, unknown
from tunekit.problem import FIELDS
from tunekit.shapes import Shape
from tunekit.spreadsheet import write_csv
from tunekit.table import load_table

if TYPE_CHECKING:
    from tunekit.tuning.measure.bench import Row

COLUMNS = (
    *("name", "gpu", *FIELDS, "served_by", "time_us", "spread_us", "tflops", "peak_bytes"),
    *("peer", "peer_us", "peer_spread_us", "peer_peak_bytes", "ratio", "target", "met", "reason"),
    *("repeated_us", "new_length_us", "sdpa_repeated_us", "sdpa_new_length_us"),
    *("sm_clock_mhz", "temperature_c", "throttling", "torch", "cudnn"),
)
Record = dict[str, Any]  # a row of the CSV: one problem and one peer


@problem_flags
def bench(
    flags: ProblemFlags,
    table: TableOption = None,
    peers: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[,NAME]|all",
            help="sdpa, cudnn, flash, efficient, unfused, flex, varlen. Default: the row's peer, else the usual one.",
        ),
    ] = None,
    family: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Your own family in the table.")] = None,
    host: Annotated[bool, typer.Option("--host", help="Also time the host's part of a call, against SDPA's.")] = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a row for each problem and peer.")] = None,
) -> None:
    """Race tunekit.attention against its peers. A ratio is the peer's time over ours; a wrong output exits with 1."""
    loaded = load_table(*[table] if table else [])

    import torch

    from tunekit.runtime.launch.driver import target_of
    from tunekit.runtime.policy import use_table
    from tunekit.tuning.measure.bench import host_times, race

    if family:
        use_table(loaded, families=family)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    small = {} if on_gpu else {"batch": 1, "heads": max(flags.given.get("kv_heads", [1]))}
    shapes = flags.shapes(seq=1024, dim=64, **small)
    plans = [(shape, *_contest(shape, peers)) for shape in shapes]
    setting = {"gpu": target_of(device).gpu, "torch": str(torch.__version__), "cudnn": torch.backends.cudnn.version()}
    if not on_gpu:
        print("There is no GPU: these are the CPU's times, which tell nothing about one.", file=sys.stderr)

    records: list[Record] = []

    def save() -> None:
        if csv:
            write_csv(csv, COLUMNS, ([record.get(column) for column in COLUMNS] for record in records))

    save()
    width = max(len(_label(shape)) for shape in shapes)
    print(f"{setting['gpu']}, torch {setting['torch']}, cuDNN {setting['cudnn']}")
    print(_line(width, "shape", "us", "TFLOP/s", "MB", "peer", "us", "MB", "ratio", "target", "served by"))
    for shape, names, targets in plans:
        row = race(shape.problem, names, loaded, device)
        if row.conditions.warning:
            warnings.warn(row.conditions.warning, stacklevel=1)
        times = host_times(shape.problem, loaded, device)._asdict() if host and row.ours.timing else {}
        fresh = [setting | times | record for record in _records(shape, row, targets)]
        _print(width, _label(shape), fresh)
        records += fresh
        save()
    _summarise(records)
    if any("time_us" not in record for record in records):
        raise typer.Exit(1)


def _contest(shape: Shape, peers: str | None) -> tuple[list[str], dict[str, float]]:
    """The peers of this row, and the ratio that it is to reach against its own."""
    from tunekit.tuning.measure.peers import PEERS, usual_peer

    own = shape.extra.get("peer", "").strip().lower() or usual_peer(shape.problem)
    asked = [name.strip() for name in (peers or own).lower().split(",")]
    names = list(PEERS) if asked == ["all"] else list(dict.fromkeys(asked))
    for name in (*names, own):
        if name not in PEERS:
            raise unknown("peer", name, PEERS)
    if not (text := shape.extra.get("target", "").strip()):
        return names, {}
    try:
        target = float(text.lower().removesuffix("x").replace(",", "."))
    except ValueError:
        target = math.nan
    if not 0 < target < math.inf:
        raise TunekitError(f"the target of {_label(shape)} must be a ratio such as 1.25, not {text!r}")
    return names, {own: target}


def _records(shape: Shape, row: "Row", targets: dict[str, float]) -> list[Record]:
    common: Record = {"name": shape.name, **shape.problem.flags(), "served_by": row.served_by}
    if (ours := row.ours.timing) is None:
        return [common | {"reason": row.ours.reason}]
    common |= ours._asdict() | row.conditions._asdict()
    common |= {"tflops": shape.problem.flops / ours.time_us / 1e6, "peak_bytes": row.ours.peak_bytes}
    records = []
    for name, (timing, peak_bytes, reason) in row.peers.items():
        record = common | {"peer": name, "peer_peak_bytes": peak_bytes, "reason": reason, "target": targets.get(name)}
        if timing:
            ratio = timing.time_us / ours.time_us
            record |= {"peer_us": timing.time_us, "peer_spread_us": timing.spread_us, "ratio": ratio}
            record["met"] = ratio >= targets[name] if name in targets else None
        records.append(record)
    return records


def _print(width: int, label: str, records: list[Record]) -> None:
    first = records[0]
    if "time_us" not in first:
        print(f"{label:{width}}  WRONG, served by {first['served_by']}: {first['reason']}", flush=True)
        return
    for record in records:
        ours = [label, f"{record['time_us']:.1f}", f"{record['tflops']:.0f}", _megabytes(record["peak_bytes"])]
        theirs = ["-", "-", "-"]
        if "ratio" in record:
            theirs = [f"{record['peer_us']:.1f}", _megabytes(record["peer_peak_bytes"]), f"{record['ratio']:.3f}"]
        target = f"{record['target']:.2f} {'met' if record.get('met') else 'MISSED'}" if record["target"] else ""
        notes = [record["served_by"]] if record is first else []
        notes += [f"{record['peer']} cannot run: {record['reason']}"] if record["reason"] else []
        print(_line(width, *(ours if record is first else [""] * 4), record["peer"], *theirs, target, "; ".join(notes)))
    for call, key in (("a repeated call", "repeated_us"), ("a new length", "new_length_us")):
        if key in first:
            sdpa = first[f"sdpa_{key}"]
            against = f", {first[key] / sdpa:.3g} of SDPA's {sdpa:.1f} us" if sdpa else ""
            print(f"  host time of {call}: {first[key]:.1f} us{against}")
    sys.stdout.flush()


def _summarise(records: list[Record]) -> None:
    ratios: dict[str, list[float]] = {}
    for record in records:
        if "ratio" in record:
            ratios.setdefault(record["peer"], []).append(record["ratio"])
    for peer, values in ratios.items():
        if len(values) > 1:
            mean = statistics.geometric_mean(values)
            print(f"against {peer}: geometric mean {mean:.3f} over {len(values)} rows, lowest {min(values):.3f}")
    if targets := [bool(record.get("met")) for record in records if record.get("target")]:
        print(f"targets met: {sum(targets)} of {len(targets)}")


def _label(shape: Shape) -> str:
    return " ".join(shape.name.split()) or str(shape.problem)


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:.1f}"


def _line(width: int, *cells: str) -> str:
    return "{:{width}} {:>10} {:>7} {:>8}  {:9} {:>10} {:>8} {:>7}  {:11}  {}".format(*cells, width=width).rstrip()
