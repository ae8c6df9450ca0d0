"""Entries, trials and finals with made-up times, and the command line as a function."""

import functools

from tunekit.cli import main
from tunekit.problem import Problem
from tunekit.table import Entry, dumps
from tunekit.tuning.store.log import LogWriter
from tunekit.tuning.store.records import Contestant, Final, Trial

H100 = "NVIDIA H100 80GB HBM3"
CARD = {"gpu": H100, "arch": "sm_90", "sms": 132}
problem = functools.partial(Problem.of, seq=1024, dim=64)


def entry(on=None, **fields):
    made_up = {"family": "triton", "config": {"block_m": 128}, "time_us": 100.0}
    return Entry(**CARD | made_up | fields, problem=on or problem())


def table_file(path, *entries):
    path.write_bytes(dumps(entries))
    return path


def trial(on=None, **fields):
    made_up = {"family": "triton", "config": {"block_m": 128}, "time_us": 100.0}
    return Trial(**CARD | made_up | fields, problem=on or problem())


def final(on=None, ranking=(("triton", 100.0), ("torch", 125.0)), **fields):
    """`ranking` holds (family, time); each kernel's `place` knob is its place."""
    contestants = tuple(
        Contestant(family=family, config={} if family == "torch" else {"place": place}, time_us=time)
        for place, (family, time) in enumerate(ranking)
    )
    return Final(**CARD | {"contestants": contestants} | fields, problem=on or problem())


def logged(folder, *records):
    with LogWriter(folder) as log:
        for record in records:
            log.write(record)
    return folder


def run(capsys, *arguments):
    """The exit status, stdout and stderr of a command."""
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()
