// ---- Schedule -------------------------------------------------------------------------------------------------------
// A warpgroup's first piece of a block's dQ. It has none if that is DQ_PIECES or more.
DEVICE int first_piece(int owner, int group) {
  return DQ_PIECES % GROUPS == 0 ? group : group - owner + (group < owner ? GROUPS : 0);
}

// A tile's link in the chain of its dK or dV.
DEVICE Link link_of(const Params& p, const Tile& tile, Gradient gradient) {
  const u32 number = key_tile_number(p, tile.sequence, tile.batch, tile.kv_head, tile.index);
  if (p.shares_apart) return {number * p.parts + tile.part, 0, Action::apart, gradient};
  return {number, u32(tile.part), action_in_chain(tile.part, p.parts), gradient};
}

// Walks a tile's steps: the blocks downwards, so that under a causal mask all tiles begin at the same one, and for
// each block the folded heads.
struct Walk {
  int block, head, first_block, end_head;

  static DEVICE Walk of(const Params& p, const Tile& tile) {
    Blocks blocks = seeing_tile(p, tile.sequence, tile.index);
    const int split = u32(tile.part) / p.head_parts, head_part = tile.part - split * p.head_parts;
    if (p.query_splits > 1) {
      const u32 count = ceil_div(tile.sequence.queries, BLOCK_M);
      blocks.first = max(blocks.first, int(count * split / p.query_splits));
      blocks.last = min(blocks.last, int(count * (split + 1) / p.query_splits));
    }
    const int end_head = (tile.kv_head + 1) * p.group - (p.head_parts - 1 - head_part) * p.fold;
    Walk walk = {blocks.last - 1, 0, blocks.first, end_head};
    walk.head = walk.first_head(p, tile);
    if (MASK) walk.skip_hidden(p, tile);
    return walk;
  }
  DEVICE bool done() const { return block < first_block; }
  DEVICE void advance(const Params& p, const Tile& tile) {
    next_head(p, tile);
    if (MASK) skip_hidden(p, tile);
  }

  // Goes on to the next step that the mask leaves. Unless the folded heads' masks differ, it takes four blocks at once.
  DEVICE void skip_hidden(const Params& p, const Tile& tile) {
    if (p.visit_heads > 1 && p.fold > 1) {
      while (!done() && !visits_row(p, tile.batch, head, tile.index)[block]) next_head(p, tile);
      return;
    }
    const uint4* fours = reinterpret_cast<const uint4*>(visits_row(p, tile.batch, head, tile.index));
    while (!done()) {
      const uint4 four = fours[block >> 2];
      const u32 visited = (four.x != 0) | (four.y != 0) << 1 | (four.z != 0) << 2 | (four.w != 0) << 3;
      const u32 ahead = visited & (2 << (block & 3)) - 1;
      block = (block & ~3) + 31 - __clz(ahead);  // with none, the last of the next four
      if (ahead) return;
    }
  }

  DEVICE void next_head(const Params& p, const Tile& tile) {
    if (++head < end_head) return;
    head = first_head(p, tile);
    --block;
  }
  DEVICE int first_head(const Params& p, const Tile& tile) const { return max(end_head - p.fold, tile.kv_head * p.group); }
};

// The tiles of one sequence, K/V head and part form a strip. Strips are taken p.section at a time, and within a
// section tile by tile: a small section stays in L2, and a large one puts time between the links of a chain.
// All first parts come before the second ones, which keeps the links of dK's and dV's chains as far apart as can be.
struct Scheduler {
  int batch = 0;
  u32 tiles_before = 0;  // how far the walk along a packed batch has come

  DEVICE bool next(const Params& p, Tile& tile) {
    const u32 ticket = atomicAdd(tickets(p), 1);
    const u32 strips = p.kv_heads * p.parts;
    if (!PACKED) {
      if (ticket >= p.batch * strips * p.key_tiles) return false;
      place(p, tile, ticket, p.batch * strips, p.key_tiles);
      tile.sequence = Sequence::of(p, tile.batch);
      return true;
    }
    for (; batch < p.batch; ++batch) {
      tile.sequence = Sequence::of(p, batch);
      const u32 tiles = ceil_div(tile.sequence.keys, BLOCK_N);
      if (ticket < tiles_before + strips * tiles) {
        place(p, tile, ticket - tiles_before, strips, tiles);
        tile.batch = batch;
        return true;
      }
      tiles_before += strips * tiles;
    }
    return false;
  }

 private:
  static DEVICE void place(const Params& p, Tile& tile, u32 item, u32 strips, u32 tiles) {
    const u32 first_strip = item / (p.section * tiles) * p.section;
    const u32 width = min(p.section, strips - first_strip), rest = item - first_strip * tiles;
    const u32 strip = first_strip + rest % width;
    tile.index = rest / width;
    tile.part = strip / (strips / p.parts);
    tile.kv_head = strip % p.kv_heads;
    tile.batch = strip / p.kv_heads % p.batch;
  }
};
