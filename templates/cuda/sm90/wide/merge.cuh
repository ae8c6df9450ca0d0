// ---- Merge -----------------------------------------------------------------------------------------------------------
// Few tiles are split, into many shares with wide rows. So the panels of all their rows are dealt to all warps.
constexpr int MOST_NOTES = 32 * 160;  // waves times thread blocks

DEVICE void merge_panel(const Params& p, const SplitTile& split, int row, int panel) {
  constexpr int AT_ONCE = PAIRED ? 10 : 18;  // all the shares, if eight requests fill the card
  if (!split.tile.has_output(p, row)) return;
  const int column = 128 * panel + 4 * lane();
  auto row_of_share = [&](int share) { return partial_row(p, split.tile.partial + share * split.stride, row); };
  RowPiece<> piece;
  piece.fold_in<AT_ONCE>(split.shares, column, row_of_share);
  piece.store_output(p, split.tile, row, column);
}

extern "C" __global__ void __launch_bounds__(32 * MERGE_WARPS, 4) merge(const __grid_constant__ Params p) {
  admit_next_kernel();
  // `attention` has already waited for the lengths. One block must outlast it, so that the next kernel waits for both.
  const int all_notes = Totals::waves_of_notes(p) * gridDim.x;
  if (all_notes || blockIdx.x + blockIdx.y == 0) await_previous_kernel();

  __shared__ u32 split_tiles[MOST_NOTES / 32];  // a bit for each note
  _Pragma("unroll 1") for (int note = threadIdx.x; note - lane() < all_notes; note += 32 * MERGE_WARPS) {
    const bool is_written = note < all_notes && (HAS_LINE || note >= gridDim.x);
    split_tiles[note / 32] = __ballot_sync(ALL_LANES, is_written && notes(p)[note].shares);
  }
  __syncthreads();

  const int warps = gridDim.x * gridDim.y * MERGE_WARPS, tasks_of_tile = p.tile_rows * V_PANELS;
  int task = (blockIdx.y * gridDim.x + blockIdx.x) * MERGE_WARPS + threadIdx.x / 32;
  _Pragma("unroll 1") for (int first = 0; first < all_notes; first += 32) {
    const u32 bits = split_tiles[first / 32];
    const int tasks = __popc(bits) * tasks_of_tile;
    const int bits_up_to_lane = __popc(bits << 31 - lane());
    _Pragma("unroll 1") for (; task < tasks; task += warps) {
      const int note = first + __popc(__ballot_sync(ALL_LANES, bits_up_to_lane <= task / tasks_of_tile));
      const SplitTile split = notes(p)[note];
      merge_panel(p, split, task % tasks_of_tile / V_PANELS, task % V_PANELS);
    }
    task -= tasks;
  }
}
