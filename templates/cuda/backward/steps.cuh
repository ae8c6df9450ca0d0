// ---- Tiles, steps and chains ----------------------------------------------------------------------------------------
// The tiles that have shares of one sum form a chain, and add them in its order. The first stores its share, and the
// last writes the gradient, so the sum is neither zeroed nor converted by another kernel, and always has the same
// bits. Tiles are claimed by a ticket in the chains' order, so a block waits only for blocks that already run.
enum class Action : unsigned char {
  only,  // there is no other share
  first,
  middle,
  last,
  unordered,  // `prepare` has zeroed the sum, and `finish` converts it
  apart,  // the share has a place of its own, where `add_shares` finds it
};

struct __align__(4) Link {
  u32 number;  // of the query block or key tile
  u32 turn;  // shares before this one
  Action action;
  Gradient gradient;
  unsigned char owner;  // the warpgroup that computes dQ's first piece; the next pieces go round
};

DEVICE Action action_in_chain(int turn, int shares) {
  if (shares == 1) return Action::only;
  return turn == 0 ? Action::first : turn == shares - 1 ? Action::last : Action::middle;
}

// The box of `rows` rows from row `first` of a sequence that begins at `start` and has `length` of them.
DEVICE Place place_of(int batch, int head, int start, int length, int first, int rows) {
  const int2 row = RAGGED ? clipped(start + first, length - first, rows) : int2{first, 0};
  return {row.x, row.y, head, PACKED ? 0 : batch};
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
  DEVICE Place keys_at(int first, int rows) const { return place_of(batch, kv_head, sequence.kv_start, sequence.keys, first, rows); }
  DEVICE Place queries_at(int head, int first, int rows) const {
    return place_of(batch, head, sequence.q_start, sequence.queries, first, rows);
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

  static DEVICE Step of(const Params& p, const Sequence& sequence, int batch, int head, int block, int tile, Visit visit) {
    Step step = {};
    step.flags.active = visit.active();
    step.flags.masked = visit.masked();
    step.flags.at_edge = groups_at_edge(p, sequence, block, tile);
    step.number = query_block_number(p, sequence, batch, head, block);
    step.block = block;
    step.head = head;
    if (ALIBI) step.slope = LOG2_E * p.alibi_slopes[batch * p.slope_stride + head];
    if (DROPOUT) step.dropout = Dropout::of(p.dropout_seed, batch, head);
    return step;
  }
};
