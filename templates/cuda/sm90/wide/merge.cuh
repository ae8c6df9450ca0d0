// ---- Merge -----------------------------------------------------------------------------------------------------------
// The rows of the split tiles are dealt to all warps: whole where there are many, and otherwise a panel at a time.
constexpr int MOST_NOTES = 32 * 160;  // waves times thread blocks
constexpr int MANY_ROWS = 1024;

// Each trip to L2 brings AT_ONCE shares of PANELS panels.
template <int PANELS, int AT_ONCE>
DEVICE void merge_panels(const Params& p, const SplitTile& split, int row, int first_panel) {
  const int column = 128 * first_panel + 4 * lane();
  auto row_of_share = [&](int share) { return partial_row(p, split.tile.partial + share * split.stride, row); };
  RowPiece<4 * PANELS, 128> piece;
  piece.template fold_in<AT_ONCE>(split.shares, column, row_of_share);
  piece.store_output(p, split.tile, row, column);
}

extern "C" __global__ void __launch_bounds__(32 * MERGE_WARPS, 4) merge(const __grid_constant__ Params p) {
  admit_next_kernel();
  await_previous_kernel();
  __shared__ u32 split_tiles[MOST_NOTES / 32];  // a bit for each note
  const int all_notes = (1 + p.split_waves) * gridDim.x;
  const bool are_written = *has_notes(p);
  _Pragma("unroll 1") for (int note = threadIdx.x; note - lane() < all_notes; note += 32 * MERGE_WARPS) {
    const bool exists = note < all_notes && (HAS_LINE || note >= gridDim.x);
    const SplitTile& split = notes(p)[exists ? note : 0];
    const bool is_split = (split.shares != 0) & (split.tile.batch >= 0);  // brings both of its sectors into L1
    split_tiles[note / 32] = __ballot_sync(ALL_LANES, are_written & exists & is_split);
  }
  __syncthreads();

  const int tasks_of_row = i64(p.items) * p.tile_rows >= MANY_ROWS ? 1 : V_PANELS;
  const int warps = gridDim.x * gridDim.y * MERGE_WARPS, tasks_of_tile = p.tile_rows * tasks_of_row;
  int task = (blockIdx.y * gridDim.x + blockIdx.x) * MERGE_WARPS + threadIdx.x / 32;
  _Pragma("unroll 1") for (int first = 0; first < all_notes; first += 32) {
    const u32 bits = split_tiles[first / 32];
    const int tasks = __popc(bits) * tasks_of_tile;
    const int bits_up_to_lane = __popc(bits << 31 - lane());
    _Pragma("unroll 1") for (; task < tasks; task += warps) {
      const int note = first + __popc(__ballot_sync(ALL_LANES, bits_up_to_lane <= task / tasks_of_tile));
      const SplitTile split = notes(p)[note];
      const int row = tasks_of_row == 1 ? task % tasks_of_tile : task % tasks_of_tile / V_PANELS;
      if (!split.tile.has_output(p, row)) continue;
      if (tasks_of_row == 1) merge_panels<V_PANELS, 4>(p, split, row, 0);
      else merge_panels<1, 16>(p, split, row, task % V_PANELS);
    }
    task -= tasks;
  }
}
