"""How finely a backward call is divided, and in which order its parts are taken. Both follow from the call.

A work item is a tile of keys with some of the query heads that share them, and some of their queries. Small items fill
the card evenly. But each costs a load of K and V, and the items of one tile must then add up their dK and dV in turn.
Time is counted in steps, of one block of queries against one tile.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.family import Config, Value
from tunekit.problem import Spec

FROM_THE_CALL: dict[str, Value] = {
    "fold_heads": 0,
    "split_queries": 0,
    "stagger": 0,
}  # other values suit only one problem

# These are fitted to a sweep of the divisions and sections of 210 problems on an H200.
_ITEM_STEPS = 3.3  # loading K and V, and storing dK and dV
_SHARE_STEPS = 1.5  # what it adds when those go into a sum
_TURN_STEPS = 1.05  # from one share of a sum to the next
_APART_STEPS = 2.0  # of a kernel that adds all shares at once
_MOST_APART_WAVES = 2  # the shares of more items would not stay in L2
_LAG_STEPS = 1.75  # by which a tile follows the one before it, when both add to the same dQ in order
_UNEVEN_SPLIT_STEPS = 4.8  # for each further split of a causal call's queries, whose short items wait for the long ones
_UNEVEN = 0.25  # of the longest item, by which the SMs finish apart when the tiles differ
_TAIL = 0.33  # the same when they are alike; and as much again when the folds differ
_IDLE = 0.5  # of the last wave's idle time, which is lost. The busy SMs gain the rest in clock and bandwidth
_LEAD_STEPS, _CAUSAL_LEAD_STEPS, _FOLD_POWER = 3.4, 4.5, 0.7
_MOST_WAVES = 8  # finer items than fill the card this often gain nothing
_SPLITS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)


class Division(NamedTuple):
    fold: int  # query heads of an item. A group's first item may have fewer
    head_parts: int
    query_splits: int
    parts: int  # items of a tile


class StepCounts(NamedTuple):
    """The steps of a call. Those of a ragged batch are a guess, as the host reads no lengths."""

    kv_heads: int  # of the whole batch
    group: int
    tiles: float  # of a head
    blocks: int  # of a head's queries
    most_blocks: int  # that see one tile
    mean_blocks: float
    is_ordered: bool  # whether the tiles add to dQ in turn

    @classmethod
    def of(cls, spec: Spec, call: Call, config: Config) -> "StepCounts":
        block_m, block_n = int(config["block_m"]), int(config["block_n"])
        blocks, tiles = ceil_div(call.seq, block_m), ceil_div(call.kv_seq, block_n)
        most = min(blocks, (call.window_left + call.window_right + block_n) // block_m + 1)
        shortening = min(tiles - 1, (most - 1) * block_m / block_n) * block_n / block_m if spec.causal else 0
        mean = most - shortening * most / (2 * blocks)
        filled = min(1.0, call.kv_rows / (call.batch * call.kv_seq)) if spec.ragged == "packed" else 1.0
        kv_heads = call.batch * call.kv_heads
        is_ordered = config["dq_sum"] == "ordered"
        return cls(kv_heads, call.group, max(1.0, tiles * filled), blocks, most, mean * (1 + filled) / 2, is_ordered)

    def divided(self, fold: int, query_splits: int) -> Division:
        head_parts = ceil_div(self.group, fold)
        return Division(fold, head_parts, query_splits, head_parts * query_splits)

    def longest_item(self, division: Division) -> int:
        return division.fold * min(self.most_blocks, ceil_div(self.blocks, division.query_splits))

    def steps(self, division: Division, sms: int) -> float:
        """Of the SM that finishes last."""
        tiles = self.kv_heads * self.tiles
        items = tiles * division.parts
        overhead = _ITEM_STEPS + _SHARE_STEPS * (division.parts > 1)
        longest = self.longest_item(division) + overhead
        summing = self._turns(division, sms)
        if self.keeps_shares_apart(division, sms):
            summing = _APART_STEPS + overhead * (items > sms)  # it waits for a second wave, however short
        waits = summing + self.lag(division, sms)
        even = (tiles * self.group * self.mean_blocks + items * overhead) / sms
        less, more = sorted((even, longest))
        if self.mean_blocks < self.most_blocks:
            return more + _UNEVEN * less**2 / more + waits + _UNEVEN_SPLIT_STEPS * (division.query_splits - 1)
        in_waves = -(-items // sms) * longest
        idle = _IDLE * (in_waves - more) if self.group % division.fold == 0 else _TAIL * less
        return more + idle + _TAIL * less + waits

    def keeps_shares_apart(self, division: Division, sms: int) -> bool:
        """Whether another kernel adds up dK and dV: see add_shares.cuh."""
        items = self.kv_heads * self.tiles * division.parts
        return items <= _MOST_APART_WAVES * sms and self._turns(division, sms) > _APART_STEPS

    def _turns(self, division: Division, sms: int) -> float:
        """What the last of a tile's parts waits for those that run beside it."""
        return _TURN_STEPS * (min(division.parts, ceil_div(sms, self.kv_heads)) - 1)

    def lag(self, division: Division, sms: int) -> float:
        """Of the last of the tiles that start together. A whole causal tile starts at queries of its own."""
        lag = _LAG_STEPS * min(self.tiles, sms / (self.kv_heads * division.parts)) if self.is_ordered else 0
        if self.most_blocks < self.blocks:  # a window
            return lag * division.fold
        return lag if self.mean_blocks == self.most_blocks else 0

    def divisions(self, sms: int) -> Iterator[Division]:
        """Ever finer: fewer heads first, which leaves the items alike, and then fewer queries."""
        folds = dict.fromkeys(ceil_div(self.group, head_parts) for head_parts in range(1, self.group + 1))
        splits = [count for count in _SPLITS if count <= self.blocks // 2]
        for fold, query_splits in [*((fold, 1) for fold in folds), *((1, count) for count in splits)]:
            yield (division := self.divided(fold, query_splits))
            if self.kv_heads * self.tiles * division.parts >= _MOST_WAVES * sms:
                return


@lru_cache(maxsize=64)  # the lookup asks for each config of a tile, and then the launch
def _best_division(counts: StepCounts, sms: int) -> Division:
    return min(counts.divisions(sms), key=lambda division: counts.steps(division, sms))


def division_of(counts: StepCounts, config: Config, sms: int) -> Division:
    best = _best_division(counts, sms)
    if not config["fold_heads"] and not config["split_queries"]:
        return best
    fold = min(int(config["fold_heads"]), counts.group) or best.fold
    items = counts.kv_heads * counts.tiles * ceil_div(counts.group, fold)
    splits = int(int(config["split_queries"]) * sms / items) if config["split_queries"] else best.query_splits
    return counts.divided(fold, max(1, min(splits, counts.blocks // 2)))


def section_of(spec: Spec, counts: StepCounts, division: Division, config: Config, sms: int) -> int:
    """The strips whose tiles are dealt side by side: see `Scheduler` in schedule.cuh.

    All SMs together claim a tile every `longest_item / sms` steps, so a strip's next tile comes `section` times that
    later, and need not wait for its turn at dQ. A wider section than that only pushes Q, dO and the sums out of L2.
    """
    strips = counts.kv_heads * division.parts
    lead = int(config["stagger"]) or (_CAUSAL_LEAD_STEPS * division.fold**_FOLD_POWER if spec.causal else _LEAD_STEPS)
    wanted = max(1, lead * sms / counts.longest_item(division))
    return ceil_div(strips, max(1, round(strips / wanted)))
