// ---- Loading pages --------------------------------------------------------------------------------------------------
// One warp loads K and another V.
template <bool IS_V>
class PageLoader {
  static constexpr int BYTES = IS_V ? V_ROW_BYTES : K_ROW_BYTES, ROUNDS = (BLOCK_N + 31) / 32;

  const Params& p;
  Tile& tile;
  Barrier& near_end;
  const PageTable<IS_V> table{p, tile};

 public:
  DEVICE PageLoader(const Params& p, Tile& tile, Barrier& near_end) : p(p), tile(tile), near_end(near_end) {}

  template <class Buffers>
  DEVICE void load_boxes(const TensorMap& whole, const TensorMap& edge, Buffers& ring) const {
    int page = table.page_of(table.run_at(tile.blocks.last - 1, lane()));
    _Pragma("unroll 1") for (BlockIterator blocks(tile.blocks); !blocks.done(); blocks.advance()) {
      const int next_page = table.page_of(table.run_at(blocks.position - 1, lane()));
      report_progress(blocks);
      Barrier& full = ring.claim();
      __syncwarp();
      if (lane() == 0) full.arrive_and_expect(BLOCK_N * min(BYTES, ROW * ceil_div(row_bytes(), ROW)));
      __syncwarp();
      _Pragma("unroll 1") for (int index = lane(); index < p.block_runs; index += 32) {
        const int run = table.run_at(blocks.position, index);
        if (index >= 32) page = table.page_of(run);
        const Place place = table.place_of_box(page, run);
        char* to = ring.buffer() + index * p.run_rows * ROW;
        UNROLL for (int byte = 0; byte < BYTES; byte += ROW) {
          if (byte >= row_bytes()) break;  // see `clipped`
          const TensorMap& map = byte + ROW <= BYTES ? whole : edge;
          load_box(to + byte * BLOCK_N, map, first_column() + byte / CACHE_ELEMENT, place, full, table.read_once);
        }
      }
      page = next_page;
      ring.advance();
    }
  }

  template <class Buffers>
  DEVICE void copy_rows(Buffers& ring) const {
    int pages[ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; ++round)
      pages[round] = table.page_of(table.run_at(tile.blocks.last - 1, table.row_looked_up(round)));
    _Pragma("unroll 1") for (BlockIterator blocks(tile.blocks); !blocks.done(); blocks.advance()) {
      report_progress(blocks);
      Barrier& full = ring.claim();
      UNROLL for (int round = 0; round < ROUNDS; ++round) {
        const int run = table.run_at(blocks.position, table.row_looked_up(round));
        const u32 row = table.row_offset(pages[round], run, first_column());
        pages[round] = table.page_of(table.run_at(blocks.position - 1, table.row_looked_up(round)));
        const u32 to = shared_address(ring.buffer()) + 32 * round * ROW;
        if (table.read_once) table.template copy_round<BYTES, true>(to, row, BLOCK_N - 32 * round, row_bytes());
        else table.template copy_round<BYTES, false>(to, row, BLOCK_N - 32 * round, row_bytes());
      }
      track_copies(full);
      __syncwarp();
      if (lane() == 0) full.arrive();
      ring.advance();
    }
  }

 private:
  // The scheduler needs about as long to place the next tile as a few hundred keys take.
  DEVICE void report_progress(const BlockIterator& blocks) const {
    constexpr int AHEAD = (256 + BLOCK_N - 1) / BLOCK_N;
    if (!IS_V && lane() == 0 && blocks.position == min(blocks.first + AHEAD, tile.blocks.last - 1)) near_end.arrive();
  }

  // The last part of a split V may have fewer columns than the others.
  DEVICE int first_column() const { return IS_V && V_SPLITS > 1 ? tile.first_column : 0; }
  DEVICE int row_bytes() const {
    return IS_V && V_SPLITS * V_TILE != V_DIM ? min(BYTES, (V_DIM - tile.first_column) * CACHE_ELEMENT) : BYTES;
  }
};

template <bool IS_V, class Buffers>
DEVICE void load_pages(const Params& p, const TensorMap& whole, const TensorMap& edge, PagedShared& shared, Buffers ring) {
  for_each_loaded_tile(shared.common.tiles, shared.slots, [&](Tile& tile) {
    const PageLoader<IS_V> loader(p, tile, shared.loads_near_end);
    if (p.uses_tma) loader.load_boxes(whole, edge, ring);
    else loader.copy_rows(ring);
  });
}
