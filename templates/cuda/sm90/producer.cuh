// ---- Producer -------------------------------------------------------------------------------------------------------
// The copy engine is slow to fill columns beyond a head with zeros. So boxes end where the head ends, and a last,
// narrower chunk has a map of its own.
struct Source {
  const TensorMap &whole, &edge;
  DEVICE void prefetch() const {
    whole.prefetch();
    if (&edge != &whole) edge.prefetch();
  }
  // Loads the first `needed` of each row's `bytes`.
  DEVICE void load(char* to, int rows, int bytes, int needed, int element, int column, Place at, Barrier& full,
                   bool read_once) const {
    full.arrive_and_expect(rows * needed);
    UNROLL for (int byte = 0; byte < bytes; byte += ROW)
      if (byte < needed) load_box(to + byte * rows, byte + ROW <= bytes ? whole : edge, column + byte / element, at, full, read_once);
  }
};

// One thread picks the block's tiles and keeps the rings full. Key blocks go from the last, masked one to the first.
DEVICE void produce(const Params& p, const Source& queries, const Source& keys, const Source& values, Shared& shared) {
  Scheduler scheduler;
  QCursor q;
  KVCursor k, v{FIRST_V};
  const bool q_once = L2_HINTS && V_SPLITS == 1;
  const bool kv_once = L2_HINTS && p.row_tiles * p.packs_per_kv_head * V_SPLITS == 1;

  for (u32 wave = 0;; ++wave, q.advance()) {
    Tile tile;
    if (!scheduler.next(p, wave, tile)) tile.batch = NO_MORE_TILES, tile.blocks = {0, 0};
    shared.tiles[wave % TILES] = tile;
    if (!RAGGED && wave == 0) await_previous_kernel();
    const int batch = PACKED ? 0 : tile.batch;

    auto load = [&](KVCursor& cursor, Slot& slot, char* to, const Source& source, int column, int bytes, int needed,
                    int element, int block) {
      const int key = block * BLOCK_N;
      const int2 rows = RAGGED ? clipped(tile.sequence.kv_start + key, tile.sequence.keys - key, BLOCK_N) : int2{key, 0};
      slot.free.wait(cursor.phase ^ 1);
      source.load(to, BLOCK_N, bytes, needed, element, column, {rows.x, rows.y, tile.kv_head, batch}, slot.full, kv_once);
      cursor.advance();
    };
    auto load_k = [&](int block) { load(k, shared.k_slot(k.index), shared.k(k.index), keys, 0, QK_LOADED, QK_LOADED, QK_ELEMENT, block); };
    const int v_needed = V_SPLITS * V_TILE == V_DIM ? V_LOADED : min(V_LOADED, ceil_div(V_DIM - tile.first_column, 64) * ROW);
    auto load_v = [&](int block) { load(v, shared.v_slot(v.index), shared.v(v.index), values, tile.first_column, V_LOADED, v_needed, 2, block); };

    // Q's barrier also announces the tile.
    Slot& q_slot = shared.q_slots[q.index];
    if (tile.blocks.empty()) {
      q_slot.free.wait(q.phase ^ 1);
      q_slot.full.arrive();
      if (tile.batch == NO_MORE_TILES) return;
      continue;
    }
    load_k(tile.blocks.last - 1);
    q_slot.free.wait(q.phase ^ 1);
    const Place place = {0, tile.sequence.q_start + tile.first_query, tile.pack, batch};
    queries.load(shared.q[q.index], BLOCK_M, QK_LOADED, QK_LOADED, QK_ELEMENT, 0, place, q_slot.full, q_once);

    _Pragma("unroll 1") for (int block = tile.blocks.last - 1; block >= tile.blocks.first; --block) {
      if (block > tile.blocks.first) load_k(block - 1);
      load_v(block);
    }
  }
}
