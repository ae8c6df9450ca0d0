// ---- Output through the copy engine ---------------------------------------------------------------------------------
// Each warp sends its own slab, a chunk at a time, and goes on while the last one leaves. The map clips the edges.
template <int N>
DEVICE void send_slab(const Params& p, const TensorMap& out_map, Shared& shared, const Tile& tile, int slab,
                      const float (&o)[N], const RowState (&state)[2]) {
  const int query = tile.query(p, slab);
  const int valid = tile.output_rows(p) - query;
  if (valid <= 0 || (STARTS_EARLY && query < 0) || !tile.has_head(p, slab)) return;
  const int queries = max(16 >> pack_shift(p), 1);
  const int2 rows = PACKED ? clipped(tile.sequence.q_start + query, valid, queries) : int2{query, tile.batch};
  const Place place = place_of_rows(p, tile, slab, rows);
  const float inverse_sum[2] = {state[0].inverse_sum(), state[1].inverse_sum()};
  const bool padding[2] = {tile.is_padding(p, slab + slab_row(0)), tile.is_padding(p, slab + slab_row(1))};
  auto pair = [&](int i) { return output_pair(o[i], o[i + 1], inverse_sum[row_of(i)], padding[row_of(i)]); };

  UNROLL for (int column = 0; column < V_TILE; column += 64) {
    if (!tile.has_column(column)) break;  // see `clipped`
    await_stores_read();
    __syncwarp();
    UNROLL for (int piece = 0; piece < 8 && column + 8 * piece < V_TILE; piece += 2) {
      const int i = column / 2 + 4 * piece;
      const int next = column + 8 * piece + 8 < V_TILE ? i + 4 : i;  // an odd last piece is stored twice
      const u32 to = shared_address(shared.out(slab + lane() % 16)) + ((piece + lane() / 16) ^ lane() % 8) * 16;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], { %1, %2, %3, %4 };"
                   ::"r"(to), "r"(pair(i)), "r"(pair(i + 2)), "r"(pair(next)), "r"(pair(next + 2)) : "memory");
    }
    publish_shared();
    __syncwarp();
    if (lane() == 0) store_box(out_map, tile.first_column + column, place, shared.out(slab));
  }
  if (p.lse && lane_column() == 0) {
    UNROLL for (int r = 0; r < 2; ++r) store_lse(p, tile, slab + slab_row(r), state[r]);
  }
}
