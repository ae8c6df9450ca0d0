// ---- Loading pages --------------------------------------------------------------------------------------------------
// One warp loads K and another V. A block is loaded in runs of p.run_rows rows, none of which crosses a page, and each
// lane looks up one run in 32. With p.uses_tma a run is a box for the copy engine. Without, it is one row for cp.async.
//
// Rows beyond the request's length and pages before its window may hold NaN, and their numbers anything. A run that
// lies there is replaced by the nearest one in use: the mask gives it no weight.
DEVICE void copy_piece(u32 to, const void* from, bool read_once) {
  if (read_once) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, policy; }"
                 ::"r"(to), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  }
}

// Holds `full` back until this thread's copies have landed.
DEVICE void track_copies(Barrier& full) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(full.at()) : "memory");
}

template <bool IS_V>
class PageLoader {
  static constexpr int BYTES = IS_V ? V_ROW_BYTES : K_ROW_BYTES, ROUNDS = (BLOCK_N + 31) / 32;

  const Params& p;
  Tile& tile;
  Barrier& near_end;
  const int* const table = p.page_table + i64(tile.batch) * p.page_table_stride;
  const int first_run = u32(first_key(p, tile.sequence.position(p, 0))) / p.run_rows;
  const int last_run = u32(tile.sequence.keys - 1) / p.run_rows;
  const bool read_once =
      L2_HINTS && p.packs_per_kv_head * V_SPLITS == 1 && tile.sequence.queries << pack_shift(p) <= BLOCK_M;

 public:
  DEVICE PageLoader(const Params& p, Tile& tile, Barrier& near_end) : p(p), tile(tile), near_end(near_end) {}

  template <class Buffers>
  DEVICE void load_boxes(const TensorMap& whole, const TensorMap& edge, Buffers& ring) const {
    int page = page_of(run_at(tile.blocks.last - 1, lane()));
    _Pragma("unroll 1") for (BlockIterator blocks(tile.blocks); !blocks.done(); blocks.advance()) {
      const int next_page = page_of(run_at(blocks.position - 1, lane()));
      report_progress(blocks);
      Barrier& full = ring.claim();
      __syncwarp();
      if (lane() == 0) full.arrive_and_expect(BLOCK_N * min(BYTES, ROW * ceil_div(row_bytes(), ROW)));
      __syncwarp();
      _Pragma("unroll 1") for (int index = lane(); index < p.block_runs; index += 32) {
        const int run = run_at(blocks.position, index);
        if (index >= 32) page = page_of(run);
        const int2 rows = clipped(row_in_page(run), tile.sequence.keys - run * p.run_rows, p.run_rows);
        const Place place = {rows.x, rows.y, tile.kv_head, within_pool(page)};
        char* to = ring.buffer() + index * p.run_rows * ROW;
        UNROLL for (int byte = 0; byte < BYTES; byte += ROW) {
          if (byte >= row_bytes()) break;  // see `clipped`
          const TensorMap& map = byte + ROW <= BYTES ? whole : edge;
          load_box(to + byte * BLOCK_N, map, first_column() + byte / CACHE_ELEMENT, place, full, read_once);
        }
      }
      page = next_page;
      ring.advance();
    }
  }

  template <class Buffers>
  DEVICE void copy_rows(Buffers& ring) const {
    int pages[ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; ++round) pages[round] = page_of(run_at(tile.blocks.last - 1, row_looked_up(round)));
    _Pragma("unroll 1") for (BlockIterator blocks(tile.blocks); !blocks.done(); blocks.advance()) {
      report_progress(blocks);
      Barrier& full = ring.claim();
      UNROLL for (int round = 0; round < ROUNDS; ++round) {
        const u32 row = row_offset(pages[round], run_at(blocks.position, row_looked_up(round)));
        pages[round] = page_of(run_at(blocks.position - 1, row_looked_up(round)));
        const u32 to = shared_address(ring.buffer()) + 32 * round * ROW;
        if (read_once) copy_round<true>(to, row, BLOCK_N - 32 * round);
        else copy_round<false>(to, row, BLOCK_N - 32 * round);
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

  // Not `clamp`: a request with no keys has its last run before its first.
  DEVICE int run_at(int block, int index) const { return max(first_run, min(block * p.block_runs + index, last_run)); }
  DEVICE u32 entry_of(u32 run) const { return __umulhi(4 * run, p.page_multiplier) >> p.page_shift; }  // run / p.page_runs
  DEVICE int page_of(u32 run) const { return __ldg(table + entry_of(run)); }
  DEVICE int row_in_page(u32 run) const { return (run - entry_of(run) * p.page_runs) * p.run_rows; }
  // The host never sees page numbers. The consumers learn of a bad one before its keys arrive.
  DEVICE int within_pool(int page) const {
    if (!IS_V && u32(page) >= p.pages) tile.has_bad_page = true;
    return min(u32(page), p.pages - 1u);
  }

  // The last part of a split V may have fewer columns than the others.
  DEVICE int first_column() const { return IS_V && V_SPLITS > 1 ? tile.first_column : 0; }
  DEVICE int row_bytes() const {
    return IS_V && V_SPLITS * V_TILE != V_DIM ? min(BYTES, (V_DIM - tile.first_column) * CACHE_ELEMENT) : BYTES;
  }

  // In pieces of 16 bytes. The launcher leaves a pool that is too large for this to the copy engine.
  DEVICE u32 row_offset(int page, int run) const {
    constexpr int PIECE = 16 / CACHE_ELEMENT;
    const u32 page_stride = u64(IS_V ? p.v_batch : p.k_batch) / PIECE;
    const u32 head_stride = u64(IS_V ? p.v_head : p.k_head) / PIECE;
    const u32 row_stride = u64(IS_V ? p.v_row : p.k_row) / PIECE;
    return within_pool(page) * page_stride + tile.kv_head * head_stride + row_in_page(run) * row_stride + first_column() / PIECE;
  }

  // Eight lanes copy a row, a chunk at a time, so 32 rows take eight steps. The lanes of each eight look up its rows.
  static DEVICE int row_looked_up(int round) { return 32 * round + lane() % 8 * 4 + lane() / 8; }

  template <bool READ_ONCE>
  DEVICE void copy_round(u32 to, u32 own_offset, int rows) const {
    const u32 piece = lane() % 8, row = lane() / 8;
    const uint4* pool = reinterpret_cast<const uint4*>(IS_V ? p.v : p.k);
    const u32 even_step = to + row * ROW + (piece ^ row) * 16;
    const u32 odd_step = even_step ^ 4 * 16;
    UNROLL for (int step = 0; step < 8 && 4 * step < rows; ++step) {
      const uint4* from = pool + (__shfl_sync(ALL_LANES, own_offset, step, 8) + piece);
      const u32 swizzled = (step % 2 ? odd_step : even_step) + 4 * step * ROW;
      UNROLL for (int byte = 0; byte < BYTES; byte += ROW)
        if (byte + 16 * piece < row_bytes()) copy_piece(swizzled + byte * BLOCK_N, from + byte / 16, READ_ONCE);
    }
  }
};

template <bool IS_V, class Buffers>
DEVICE void load_pages(const Params& p, const TensorMap& whole, const TensorMap& edge, PagedShared& shared, Buffers ring) {
  shared.for_each_tile([&](Tile& tile) {
    const PageLoader<IS_V> loader(p, tile, shared.loads_near_end);
    if (p.uses_tma) loader.load_boxes(whole, edge, ring);
    else loader.copy_rows(ring);
  });
}
