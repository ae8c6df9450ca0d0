// ---- Panels from contiguous tensors ---------------------------------------------------------------------------------
template <bool IS_V>
struct Source {
  const Params& p;
  const Tile& tile;
  const TensorMap& map;

  // Of each block, PIECES pieces of BYTES bytes a row, from `first_column` on.
  template <int PIECES, int BYTES, class Buffers, class Report>
  DEVICE void load(Buffers& ring, int first_column, Report) const {
    const bool read_once = L2_HINTS && p.row_tiles * p.packs_per_kv_head == 1;
    _Pragma("unroll 1") for (BlockIterator blocks(tile.blocks); !blocks.done(); blocks.advance()) {
      const int key = blocks.position * BLOCK_N;
      const int2 rows = RAGGED ? clipped(tile.sequence.kv_start + key, tile.sequence.keys - key, BLOCK_N) : int2{key, 0};
      const Place place = {rows.x, rows.y, tile.kv_head, PACKED ? 0 : tile.batch};
      _Pragma("unroll 1") for (int piece = 0; piece < PIECES; ++piece) {
        const int column = first_column + piece * BYTES / 2;
        if (lane() == 0) {
          Barrier& full = ring.claim();
          full.arrive_and_expect(64 * BYTES);
          UNROLL for (int chunk = 0; chunk < BYTES / ROW; ++chunk)
            load_for_both(chunk, ring.buffer() + chunk * CHUNK, map, column + 64 * chunk, place, full, read_once);
        }
        ring.advance();
      }
    }
  }
};

// One thread announces the thread block's tiles to the other warps, and loads the part of Q that stays.
DEVICE void deal_tiles(const Params& p, const QueryMaps& queries, PagedShared& shared) {
  Scheduler scheduler;
  for (u32 wave = 0;; ++wave) {
    Tile tile;
    const bool has_tile = scheduler.next(p, wave, tile);
    if (!has_tile) tile.batch = NO_MORE_TILES;
    Barrier& placed = shared.slots[wave % TILES].claim(wave / TILES % 2);
    shared.common.tiles[wave % TILES] = tile;
    placed.arrive();

    Barrier& full = shared.common.q_slots[0].claim(wave % 2);
    if (has_tile && !tile.blocks.empty()) queries.load(shared.common.q[0], place_of_q(p, tile), full, L2_HINTS);
    else full.arrive();
    if (!has_tile) return;
  }
}
