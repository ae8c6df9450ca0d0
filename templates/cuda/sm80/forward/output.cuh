// ---- Output ---------------------------------------------------------------------------------------------------------
// Stores a slab by way of shared memory, which turns each thread's pairs into whole rows of 16-byte chunks.
DEVICE void store_rows(const Params& p, const Tile& tile, int slab, const float (&o)[V_TILE / 2],
                       const RowState (&state)[2]) {
  const OutTile rows = {slab * V_TILE * 2u};
  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = slab + slab_row(r);
    const float inverse_sum = state[r].inverse_sum();
    UNROLL for (int i = 2 * r; i < V_TILE / 2; i += 4)
      *reinterpret_cast<u32*>(shared + rows.offset(slab_row(0), 0, 8 * r, i / 4) + 2 * lane_column()) =
          output_pair(o[i], o[i + 1], inverse_sum, tile.is_padding(p, row));
    if (lane_column() == 0) store_lse(p, tile, row, state[r]);
  }
  __syncwarp();
  UNROLL for (int first = 0; first < 16 * OutTile::CHUNKS; first += 32) {
    const u32 row = u32(first + lane()) / OutTile::CHUNKS, chunk = u32(first + lane()) % OutTile::CHUNKS;
    if (row < 16 && tile.has_output(p, slab + row) && tile.has_column(8 * chunk))
      reinterpret_cast<uint4*>(output_row(p, tile, slab + row))[chunk] =
          *reinterpret_cast<const uint4*>(shared + rows.offset(row, chunk));
  }
}
