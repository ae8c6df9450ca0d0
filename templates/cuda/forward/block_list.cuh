// ---- Lists of blocks ------------------------------------------------------------------------------------------------
// From the plan, `list_blocks` makes for each tile the list of the blocks that have a visible score. A tile's `blocks`
// are then positions in its list. Tiles that the mask and the lengths do not tell apart share a list.
constexpr int BAND_ROWS = {{ band_rows }}, BANDS = {{ bands }};  // a block has flags for each band of the tile's rows
constexpr int MOST_LIST_THREADS = 1024;

struct __align__(8) ListedBlock {
  int index;
  unsigned short visible, masked;  // a bit for each band

  static DEVICE ListedBlock unplanned(int index) { return {index, 0xffff, 0xffff}; }
  DEVICE bool masks(int row) const { return masked >> u32(row) / BAND_ROWS & 1; }
  DEVICE bool shows_any(int row, int rows) const {
    const u32 first = u32(row) / BAND_ROWS, last = u32(row + rows - 1) / BAND_ROWS;
    return visible >> first & (2 << last - first) - 1;
  }
};

// p.block_lists holds the counter that deals the tiles, and then each list behind its length. It is null for a bias
// that is not planned.
struct BlockLists {
  const Params& p;

  DEVICE u32 batches() const { return p.mask_batch || PADDED ? p.batch : 1; }
  DEVICE u32 packs() const { return p.mask_head ? p.packs : 1; }
  DEVICE u32 row_tiles() const { return p.mask_row || CAUSAL || WINDOW ? p.row_tiles : 1; }
  DEVICE u32* counter() const { return static_cast<u32*>(p.block_lists); }

  DEVICE ListedBlock* list(u32 number) const {
    return static_cast<ListedBlock*>(p.block_lists) + 2 + i64(number) * (1 + ceil_div(p.kv_seq, BLOCK_N));
  }
  static DEVICE int& length(ListedBlock* list) { return list[-1].index; }

  DEVICE ListedBlock* of(const Tile& tile) const {
    const u32 row_tile = u32(tile.first_query + (STARTS_EARLY ? p.early_queries : 0) << pack_shift(p)) / BLOCK_M;
    const u32 strip = min(tile.batch, batches() - 1) * packs() + min(tile.pack, packs() - 1);
    return list(strip * row_tiles() + min(row_tile, row_tiles() - 1));
  }

  // The first of the tiles that have this list.
  DEVICE Tile tile_of(u32 number) const {
    Tile tile;
    tile.batch = number / row_tiles() / packs();
    tile.pack = number / row_tiles() % packs();
    tile.kv_head = u32(tile.pack) / p.packs_per_kv_head;
    tile.first_query = number % row_tiles() * (BLOCK_M >> pack_shift(p)) - (STARTS_EARLY ? p.early_queries : 0);
    tile.sequence = Sequence::of(p, tile.batch);
    return tile;
  }

  // Makes the `blocks` of a work item positions in its list. Shares then have equal numbers of visible blocks.
  DEVICE void select_blocks(Tile& tile) const {
    if (!p.block_lists) return;
    const bool has_queries = !PADDED || tile.first_query < tile.sequence.queries;
    tile.blocks = {0, has_queries ? length(of(tile)) : 0};
    if (tile.is_share()) tile.blocks = share_of(tile.blocks, tile.partial / p.split_tiles, p.shares);
  }
};

DEVICE int mask_heads_in_pack(const Params& p) { return p.mask_head ? min(1 << pack_shift(p), p.group) : 1; }

{% if not block_mask %}
// A small mask is planned by the thread blocks that need it, which saves a launch. Some then write the same values.
DEVICE void plan_tile(const Params& p, const Tile& tile) {
  const MaskPlan plan{p};
  const u32 first_cell = plan.row(tile.first_query) / CELL;
  const u32 cells = plan.row(tile.query(p, BLOCK_M - 1)) / CELL + 1 - first_cell;
  const u32 count = mask_heads_in_pack(p) * cells * plan.spans();
  for (u32 index = uniform(threadIdx.x / 32); index < count; index += blockDim.x / 32) {
    const u32 row = index / plan.spans();
    plan_cells<4>(p, tile.batch, tile.head(p, row / cells), index % plan.spans(), first_cell + row % cells);
  }
  __syncthreads();
}

{% endif %}
{% if additive %}
// The thread block's warps share the tile's heads and cells of rows.
DEVICE bool faint_scores_count(const Params& p, const Tile& tile) {
  const MaskPlan plan{p};
  const int top = max(tile.first_query, 0);
  const int bottom = min(tile.query(p, BLOCK_M - 1), p.seq - 1);
  const CommonKeys keys(p, tile.sequence, top, bottom);
  const u32 first_cell = plan.row(top) / CELL;
  const u32 cells = plan.row(bottom) / CELL + 1 - first_cell;
  bool count = false;
  for (u32 index = threadIdx.x / 32; index < mask_heads_in_pack(p) * cells; index += blockDim.x / 32)
    count |= !keys.outweigh_faint_scores(plan.slice(tile.batch, tile.head(p, index / cells)), first_cell + index % cells);
  return __syncthreads_or(count);
}
{% endif %}

DEVICE Cover cover_of_band(const Params& p, const Tile& tile, int band, int block, bool skips_faint) {
  const MaskPlan plan{p};
  const int first_query = tile.query(p, band * BAND_ROWS);
  const int end_query = tile.query(p, (band + 1) * BAND_ROWS - 1) + 1;
  Cover all;
  for (int head = 0; head < mask_heads_in_pack(p); ++head) {
    const int slice = plan.slice(tile.batch, tile.head(p, head));
    const int key = block * BLOCK_N;
    const Cover one = plan.cover(slice, first_query, end_query, key, key + BLOCK_N, skips_faint);
    all = {all.visible || one.visible, all.masked || one.masked};
  }
  return all;
}

// A thread block for each list, and in it a thread for each band of a block.
extern "C" __global__ void __launch_bounds__(MOST_LIST_THREADS) list_blocks(const __grid_constant__ Params p) {
  __shared__ int kept_by_warp[MOST_LIST_THREADS / 32];
  await_previous_kernel();
  const BlockLists lists{p};
  const Tile tile = lists.tile_of(blockIdx.x);
{% if not block_mask %}
  if (p.plan_with_lists) plan_tile(p, tile);
{% endif %}

  const bool skips_faint = {{ "!faint_scores_count(p, tile)" if additive else "false" }};
  const Blocks range = visible_blocks(p, tile, 0, BLOCK_M);
  const int warp = threadIdx.x / 32, band = threadIdx.x % BANDS;
  ListedBlock* list = lists.list(blockIdx.x);
  int length = 0;
  for (int first = range.first; first < range.last; first += blockDim.x / BANDS) {
    const int block = first + threadIdx.x / BANDS;
    const bool exists = block < range.last && band * BAND_ROWS < BLOCK_M;
    const Cover cover = exists ? cover_of_band(p, tile, band, block, skips_faint) : Cover{};
    const unsigned short visible = __ballot_sync(ALL_LANES, cover.visible) >> lane() & (1 << BANDS) - 1;
    const unsigned short masked = __ballot_sync(ALL_LANES, cover.masked) >> lane() & (1 << BANDS) - 1;

    const bool keeps = band == 0 && visible;
    const u32 keeping_lanes = __ballot_sync(ALL_LANES, keeps);
    if (lane() == 0) kept_by_warp[warp] = __popc(keeping_lanes);
    __syncthreads();
    const int kept = lane() < blockDim.x / 32 ? kept_by_warp[lane()] : 0;
    const int before = __reduce_add_sync(ALL_LANES, lane() < warp ? kept : 0) + __popc(keeping_lanes & (1u << lane()) - 1);
    if (keeps) list[length + before] = {block, visible, masked};
    length += __reduce_add_sync(ALL_LANES, kept);
    __syncthreads();
  }
  if (threadIdx.x == 0) BlockLists::length(list) = length;
  if (threadIdx.x == 0 && blockIdx.x == 0) *lists.counter() = 0;
}
