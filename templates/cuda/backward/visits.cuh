// ---- Which tiles a block of queries meets ---------------------------------------------------------------------------
// The key at `key` is seen by the queries first_query(), ..., end_query() - 1, as far as they exist.
DEVICE int first_query(const Params& p, const Sequence& sequence, int key) {
  return CAUSAL || WINDOW ? key - sequence.position(p, 0) - (CAUSAL ? 0 : p.window_right) : 0;
}
DEVICE int end_query(const Params& p, const Sequence& sequence, int key) {
  return WINDOW ? key - sequence.position(p, 0) + p.window_left + 1 : sequence.queries;
}

// The keys that some query of a block sees, in units of `size` keys.
DEVICE Blocks seen_by_block(const Params& p, const Sequence& sequence, int block, int size) {
  const int top = block * BLOCK_M, bottom = min(top + BLOCK_M, sequence.queries) - 1;
  const int first = first_key(p, sequence.position(p, top));
  const int end = end_key(p, sequence.keys, sequence.position(p, bottom));
  if (top > bottom || first >= end) return {0, 0};
  return {int(u32(first) / size), ceil_div(end, size)};
}

// The query blocks that see some key of a tile: exactly those for which `seen_by_block` includes it.
DEVICE Blocks seeing_tile(const Params& p, const Sequence& sequence, int tile) {
  const int left = tile * BLOCK_N, right = min(left + BLOCK_N, sequence.keys) - 1;
  const int first = max(first_query(p, sequence, left), 0);
  const int end = min(end_query(p, sequence, right), sequence.queries);
  if (left > right || first >= end) return {0, 0};
  return {int(u32(first) / BLOCK_M), ceil_div(end, BLOCK_M)};
}

// How a block meets a tile. It is all zeros where they do not meet.
struct Visit {
  u32 bits;

  static DEVICE Visit of(u32 turn, u32 active, u32 masked) { return {active ? turn << 8 | masked << 4 | active : 0}; }
  DEVICE u32 turn() const { return bits >> 8; }  // the tiles that the block meets before this one
  DEVICE u32 active() const { return bits & 15; }  // as in `Flags`
  DEVICE u32 masked() const { return bits >> 4 & 15; }
};

// A bit for each warpgroup of a tile whose keys are within the block's reach.
DEVICE u32 groups_in_reach(const Params& p, const Sequence& sequence, int block, int tile) {
  const Blocks seen = seen_by_block(p, sequence, block, 64);
  const int first = clamp(seen.first - tile * GROUPS, 0, GROUPS), end = clamp(seen.last - tile * GROUPS, 0, GROUPS);
  return (1 << end) - (1 << first);
}

// A bit for each warpgroup of a tile with a key that some query of the block cannot reach.
DEVICE u32 groups_at_edge(const Params& p, const Sequence& sequence, int block, int tile) {
  const int top = block * BLOCK_M, left = tile * BLOCK_N;
  const int first_common = first_key(p, sequence.position(p, top + BLOCK_M - 1));
  const int end_common = end_key(p, sequence.keys, sequence.position(p, top));
  u32 groups = 0;
  UNROLL for (int group = 0; group < GROUPS; ++group)
    groups |= (left + 64 * group < first_common || left + 64 * group + 64 > end_common) << group;
  return groups;
}

// With a mask, `list_visits` writes a table for each sequence and head that differs from the others: a row for each
// tile with the blocks' visits, and a last one with the number of tiles that each block meets.
DEVICE int row_length(const Params& p) { return (p.query_blocks + 3) / 4 * 4; }
DEVICE u32* visits_row(const Params& p, int batch, int head, int tile) {
  const int table = (p.visit_batches > 1 ? batch * p.visit_heads : 0) + (p.visit_heads > 1 ? head : 0);
  return workspace_part<u32>(p, p.visits_at) + (i64(table) * (p.key_tiles + 1) + tile) * row_length(p);
}

DEVICE Visit visit_of(const Params& p, const Sequence& sequence, int batch, int head, int block, int tile) {
  if (MASK) return {visits_row(p, batch, head, tile)[block]};
  const int turn = tile - seen_by_block(p, sequence, block, BLOCK_N).first;
  return Visit::of(turn, groups_in_reach(p, sequence, block, tile), 0);
}

// The number of tiles that have a share in a block's dQ.
DEVICE int tiles_met(const Params& p, const Sequence& sequence, int batch, int head, int block) {
  if (MASK) return visits_row(p, batch, head, p.key_tiles)[block];
  const Blocks tiles = seen_by_block(p, sequence, block, BLOCK_N);
  return tiles.last - tiles.first;
}
