// ---- Schedule -------------------------------------------------------------------------------------------------------
// The tiles that have shares of one sum form a chain, and add them in its order. The first stores its share, and the
// last writes the gradient, so the sum is neither zeroed nor converted by another kernel, and always has the same
// bits. Tiles are claimed by a ticket in the chains' order, so a block waits only for blocks that already run.
enum class Action : unsigned char {
  only,  // there is no other share
  first,
  middle,
  last,
  unordered,  // `prepare` has zeroed the sum, and `finish` converts it
};

struct __align__(4) Link {
  u32 number;  // of the query block or key tile
  u32 turn;  // shares before this one
  Action action;
  Gradient gradient;
  unsigned char owner;  // the warpgroup that computes dQ's first piece; the next pieces go round
};

// A warpgroup's first piece of a block's dQ. It has none if that is DQ_PIECES or more.
DEVICE int first_piece(int owner, int group) {
  return DQ_PIECES % GROUPS == 0 ? group : group - owner + (group < owner ? GROUPS : 0);
}

DEVICE Action action_in_chain(int turn, int shares) {
  if (shares == 1) return Action::only;
  return turn == 0 ? Action::first : turn == shares - 1 ? Action::last : Action::middle;
}

// A work item: a tile of keys, with up to p.fold of the query heads that share them and one of p.query_splits ranges of
// the queries. The p.parts items of the same keys form the chain of their dK and dV. The shorter ones come first, so that
// none waits long: those with the early queries, and the one with a group's leftover heads.
constexpr int NO_MORE_TILES = -1;  // as a tile's batch
struct Tile {
  int batch, kv_head, index, part;
  Sequence sequence;
  int has_steps;

  DEVICE int first_key() const { return index * BLOCK_N; }
  DEVICE Link link(const Params& p, Gradient gradient) const {
    return {key_tile_number(p, sequence, batch, kv_head, index), u32(part), action_in_chain(part, p.parts), gradient};
  }
};

// All that the consumers branch on in a step, in one word. The first three have a bit for each warpgroup.
struct Flags {
  u32 active : 4;  // the block sees some of its keys
  u32 masked : 4;  // attn_mask bears on some of them
  u32 at_edge : 4;  // some of them are out of some query's reach
  u32 swamped : 1;  // the block has swamped rows
  u32 ends_tile : 1, action : 3, owner : 15;
};
DEVICE Flags uniform(Flags flags) {
  int word;
  memcpy(&word, &flags, sizeof word);
  word = uniform(word);
  memcpy(&flags, &word, sizeof word);
  return flags;
}

// One block of one head's queries against a tile.
struct Step {
  Flags flags;
  u32 number;  // of the query block
  int block, head;
  float slope;
  Dropout dropout;
};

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

  // Goes on to the next step that the mask leaves. Where all heads have the same mask, it looks at four blocks at once.
  DEVICE void skip_hidden(const Params& p, const Tile& tile) {
    while (!done()) {
      const u32* visits = visits_row(p, tile.batch, head, tile.index);
      if (visits[block]) return;
      if (p.visit_heads > 1) {
        next_head(p, tile);
        continue;
      }
      for (--block; block % 4 == 3 && !done(); block -= 4) {
        const uint4 four = *reinterpret_cast<const uint4*>(visits + block - 3);
        if (four.x | four.y | four.z | four.w) break;
      }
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
