// ---- Shared memory --------------------------------------------------------------------------------------------------
// A block of K or V is too large to wait for, and to hold, as a whole. So it comes in panels of 128 columns.
constexpr int CHUNK = 64 * ROW, PANEL = 2 * CHUNK;  // bytes, of 64 rows
constexpr int K_PANELS = DIM / 128, V_PANELS = V_DIM / 128;
static_assert(DIM == V_DIM + 64 * LATENT, "a latent head is V and a tail of one chunk");
constexpr int Q_SHARED_CHUNKS = DIM / 64 - 2 * Q_PANELS;
constexpr int WEIGHT_STAGES = 2, TILES = 4;

// The first Q_PANELS of Q pass through the ring of K into registers. The other columns stay in shared memory.
struct QueryMaps {
  const TensorMap& map;

  DEVICE void load(char* to, Place at, Barrier& full, bool read_once) const {
    MatrixMaps<64, Q_SHARED_CHUNKS * ROW, 2>{map, map}.load(to, at, full, read_once, 128 * Q_PANELS);
  }
  DEVICE void load_panel(char* to, Place at, Barrier& full, int panel) const {
    MatrixMaps<64, 2 * ROW, 2>{map, map}.load(to, at, full, L2_HINTS, 128 * panel);
  }
};
using QCursor = Cursor<1>;

struct Shared {
  char q[1][Q_SHARED_CHUNKS * CHUNK];
  char panels[(K_STAGES + V_STAGES) * PANEL + TAIL_STAGES * CHUNK];
  char weights[WEIGHT_STAGES][CHUNK];  // P of a block; after a tile's last block, each row's RowState
  float shrink[WEIGHT_STAGES][64];     // what each row of O is multiplied by before those weights are added
  float2 parked[2][64];                // each row's top and sum in the chunks so far, for each accumulator
  Slot q_slots[1], panel_slots[K_STAGES + V_STAGES + TAIL_STAGES], weight_slots[WEIGHT_STAGES];
  Barrier turns[WEIGHT_STAGES];        // see `Weigher::pass_turn`
  Tile tiles[TILES];

  DEVICE Ring<K_STAGES, PANEL> keys() { return {panels, panel_slots}; }
  DEVICE Ring<LATENT ? K_STAGES : V_STAGES, PANEL> values() {
    return {panels + (LATENT ? 0 : K_STAGES) * PANEL, panel_slots + (LATENT ? 0 : K_STAGES)};
  }
  DEVICE Ring<TAIL_STAGES, CHUNK> tails() { return {panels + K_STAGES * PANEL, panel_slots + K_STAGES}; }

  DEVICE void init_barriers() {
    q_slots[0].init(12);
    for (Slot& slot : panel_slots) slot.init(4 * BLOCK_M / 64);
    for (Slot& slot : weight_slots) {
      slot.full.init(4);
      slot.free.init(8);
    }
    for (Barrier& turn : turns) turn.init(4);
  }

  // For the three warpgroups that multiply: calls `work` on each of the block's tiles, which must call `release_q`.
  template <class Work>
  DEVICE void for_each_tile(Work work) {
    for (u32 wave = 0;; ++wave) {
      q_slots[0].full.wait(wave % 2);
      const Tile& tile = tiles[wave % TILES];
      if (uniform(tile.batch) == NO_MORE_TILES) return;
      work(tile);
    }
  }
  DEVICE void release_q() { q_slots[0].release(); }
};

// As the paged family's scheduler expects it.
struct PagedShared {
  Shared common;
  Slot slots[TILES];       // of `common.tiles`
  Barrier loads_near_end;  // of the latest tile
{% if paged %}
  Totals totals;           // the scheduler's own, which is short of registers
{% endif %}
  PairsQueue queue;

  DEVICE u32 take_item(u32* counter) { return queue.take(counter); }

  DEVICE void init_barriers() {
    common.init_barriers();
    loads_near_end.init(1);
    if (PAIRED) queue.init();
    for (Slot& slot : slots) slot.init(3);
  }
};
static_assert(sizeof(PagedShared) <= SHARED_BYTES, "the launcher's size does not match this layout");
