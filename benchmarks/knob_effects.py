"""Each knob's effect on a table's winners: python benchmarks/knob_effects.py TABLE FAMILY SHAPES.csv

For each row, the family's best config races every config that differs from it in one knob. Prints CSV.
"""

import sys
from collections.abc import Iterator

from tunekit.kernels.family import Config, Family
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import Target
from tunekit.problem import Problem
from tunekit.shapes import read_shapes
from tunekit.table import load_table
from tunekit.tuning.search.space import load_space
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker


def changes(family: Family, best: Config, problem: Problem, target: Target) -> Iterator[tuple[str, Config]]:
    for knob, values in load_space(family).values.items():
        for value in values:
            config = {**best, knob: value}
            if value != best[knob] and not family.why_not(problem.spec, config, target):
                yield knob, config


def main(table_path: str, family_name: str, shapes_path: str) -> None:
    table, family = load_table(table_path), built_in(family_name)
    print("shape,knob,best,value,time_over_best")
    with Worker() as worker:
        for shape in read_shapes(shapes_path):
            entry = table.get(shape.problem, worker.target.gpu)
            best = next((each.config for each in entry.leaders if each.family == family.name), None) if entry else None
            if best is None:
                print(f"{shape.name}: the table has no {family.name} config", file=sys.stderr)
                continue
            rivals = list(changes(family, best, shape.problem, worker.target))
            configs = [best, *(config for _, config in rivals)]
            first, *others = worker.final(shape.problem, [Candidate(family.name, each) for each in configs]).outcomes
            for (knob, config), outcome in zip(rivals, others, strict=True):
                ratio = (
                    f"{outcome.timing.time_us / first.timing.time_us:.3f}" if outcome.timing and first.timing else ""
                )
                print(shape.name, knob, best[knob], config[knob], ratio or outcome.status, sep=",", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
