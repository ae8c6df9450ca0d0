// ---- Finding a tile's keys -------------------------------------------------------------------------------------------
// A block is loaded in runs of p.run_rows rows, none of which crosses a page, and each lane looks up one run in 32.
// With p.uses_tma a run is a box for the copy engine. Without, it is one row for cp.async.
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
class PageTable {
  const Params& p;
  Tile& tile;
  const int* const table = p.page_table + i64(tile.batch) * p.page_table_stride;
  const int first_run = u32(first_key(p, tile.sequence.position(p, 0))) / p.run_rows;
  const int last_run = u32(tile.sequence.keys - 1) / p.run_rows;

 public:
  const bool read_once =
      L2_HINTS && p.packs_per_kv_head * V_SPLITS == 1 && tile.sequence.queries << pack_shift(p) <= BLOCK_M;

  DEVICE PageTable(const Params& p, Tile& tile) : p(p), tile(tile) {}

  // Not `clamp`: a request with no keys has its last run before its first.
  DEVICE int run_at(int block, int index) const { return max(first_run, min(block * p.block_runs + index, last_run)); }
  DEVICE int page_of(u32 run) const { return __ldg(table + entry_of(run)); }

  DEVICE Place place_of_box(int page, int run) const {
    const int2 rows = clipped(row_in_page(run), tile.sequence.keys - run * p.run_rows, p.run_rows);
    return {rows.x, rows.y, tile.kv_head, within_pool(page)};
  }

  // In pieces of 16 bytes. The launcher leaves a pool that is too large for this to the copy engine.
  DEVICE u32 row_offset(int page, int run, int column) const {
    constexpr int PIECE = 16 / CACHE_ELEMENT;
    const u32 page_stride = u64(IS_V ? p.v_batch : p.k_batch) / PIECE;
    const u32 head_stride = u64(IS_V ? p.v_head : p.k_head) / PIECE;
    const u32 row_stride = u64(IS_V ? p.v_row : p.k_row) / PIECE;
    return within_pool(page) * page_stride + tile.kv_head * head_stride + row_in_page(run) * row_stride + column / PIECE;
  }

  // Eight lanes copy a row, a chunk at a time, so 32 rows take eight steps. The lanes of each eight look up its rows.
  static DEVICE int row_looked_up(int round) { return 32 * round + lane() % 8 * 4 + lane() / 8; }

  // `bytes` is BYTES, or fewer.
  template <int BYTES, bool READ_ONCE>
  DEVICE void copy_round(u32 to, u32 own_offset, int rows = 32, int bytes = BYTES) const {
    const u32 piece = lane() % 8, row = lane() / 8;
    const uint4* pool = reinterpret_cast<const uint4*>(IS_V ? p.v : p.k);
    const u32 even_step = to + row * ROW + (piece ^ row) * 16;
    const u32 odd_step = even_step ^ 4 * 16;
    UNROLL for (int step = 0; step < 8 && 4 * step < rows; ++step) {
      const uint4* from = pool + (__shfl_sync(ALL_LANES, own_offset, step, 8) + piece);
      const u32 swizzled = (step % 2 ? odd_step : even_step) + 4 * step * ROW;
      UNROLL for (int byte = 0; byte < BYTES; byte += ROW)
        if (byte + 16 * piece < bytes) copy_piece(swizzled + byte * BLOCK_N, from + byte / 16, READ_ONCE);
    }
  }

 private:
  DEVICE u32 entry_of(u32 run) const { return __umulhi(4 * run, p.page_multiplier) >> p.page_shift; }  // run / p.page_runs
  DEVICE int row_in_page(u32 run) const { return (run - entry_of(run) * p.page_runs) * p.run_rows; }
  // The host never sees page numbers. The consumers learn of a bad one before its keys arrive.
  DEVICE int within_pool(int page) const {
    if (!IS_V && u32(page) >= p.pages) tile.has_bad_page = true;
    return min(u32(page), p.pages - 1u);
  }
};
