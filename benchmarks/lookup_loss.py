"""What a table's lookup loses against a search: python benchmarks/lookup_loss.py SHAPES.csv RESULTS [TABLE]

RESULTS is the folder of a search of those shapes; any that it has not reached are left out. What TABLE (by default
the shipped one) would run for each, its nearest entry's winner, the search's winner and SDPA meet in one final.
The shapes of held_out.csv have had no part in building the shipped table: keep it so. Prints CSV.
"""

import statistics
import sys

from tunekit.select.choice import Chooser
from tunekit.shapes import read_shapes
from tunekit.table import load_table
from tunekit.tuning.search.final import SDPA, candidate_of
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker


def main(shapes_path: str, results: str, table: str = "shipped") -> None:
    chooser, searched = Chooser(load_table(table)), load_table(results)
    losses = []
    print("shape,entry,served_us,nearest_winner_us,searched_us,sdpa_us,loss")
    with Worker() as worker:
        for shape in read_shapes(shapes_path):
            problem, target = shape.problem, worker.target
            pick, fresh = chooser.choose(problem, False, target)[0], searched.get(problem, target.gpu)
            if fresh is None:
                print(f"{results} has no entry for {shape.name}", file=sys.stderr)
                continue
            served = Candidate(pick.variant.family.name, pick.variant.config) if pick.variant else SDPA
            nearest = served
            if pick.entry and pick.choice and not pick.borrowed:
                nearest = candidate_of(pick.entry, {}, problem, target)
            contestants = [served, nearest, candidate_of(fresh, {}, problem, target), SDPA]
            final = worker.final(problem, [each for each in dict.fromkeys(contestants) if each != SDPA])
            timings = {outcome.candidate: outcome.timing for outcome in final.outcomes} | {SDPA: final.baseline}
            times = [timing.time_us for each in contestants if (timing := timings[each])]
            if len(times) < len(contestants):
                sys.exit(f"a contestant failed on {shape.name}: {[outcome.reason for outcome in final.outcomes]}")
            losses.append(times[0] / times[2] - 1)
            entry = pick.entry.name if pick.entry else ""
            print(shape.name, entry, *(f"{time:.2f}" for time in times), f"{losses[-1]:.3f}", sep=",", flush=True)
    print(f"median loss {statistics.median(losses):.1%}, worst {max(losses):.1%}, of {len(losses)}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
