// ---- Panels from contiguous tensors ---------------------------------------------------------------------------------
template <bool IS_V>
struct Source {
  const Params& p;
  const Tile& tile;
  const TensorMap& map;

  template <class Part, class Buffers, class Report>
  DEVICE void load(Part part, Buffers& ring, Report) const {
    const bool read_once = L2_HINTS && p.row_tiles * p.packs_per_kv_head == 1;
    _Pragma("unroll 1") for (BlockIterator blocks(uniform(tile.blocks)); !blocks.done(); blocks.advance()) {
      const int key = blocks.position * BLOCK_N;
      const int2 rows = RAGGED ? clipped(tile.sequence.kv_start + key, tile.sequence.keys - key, BLOCK_N) : int2{key, 0};
      const Place place = uniform(Place{rows.x, rows.y, tile.kv_head, PACKED ? 0 : tile.batch});
      UNROLL for (int piece = 0; piece < Part::COUNT; ++piece) {
        Barrier& full = ring.claim();
        if (is_elected()) {
          full.arrive_and_expect(Part::CHUNKS * CHUNK);
          load_chunks<Part::CHUNKS>(ring.buffer(), map, part.column(piece), place, full, blocks.position, read_once);
        }
        part.advance(ring);
      }
    }
  }
};

// One thread announces the thread block's tiles to the other warps, and loads the part of Q that stays.
DEVICE void deal_tiles(const Params& p, const QueryMaps& queries, PagedShared& shared) {
  if (lane() > 0) return;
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
