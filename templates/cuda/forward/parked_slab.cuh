// The result of a slab's chunks so far. Registers have no room for it, so it waits in the thread block's own partial
// result, where each thread reads what it wrote itself.
class ParkedSlab {
  const Params& p;
  const Tile& tile;
  const int slab;

  DEVICE float* row_in_memory(int r) const {
    const int own_partial = (PAGED ? 0 : p.items - p.whole_tiles) + blockIdx.x;  // one that no share uses
    return partial_row(p, own_partial, slab + slab_row(r));
  }

 public:
  DEVICE ParkedSlab(const Params& p, const Tile& tile, int slab) : p(p), tile(tile), slab(slab) {}

  template <int N>
  DEVICE void store(const float (&o)[N], const RowState (&state)[2]) const {
    __syncwarp();  // a row's four threads share its state
    UNROLL for (int r = 0; r < 2; ++r) {
      if (!tile.has_output(p, slab + slab_row(r))) continue;
      float* row = row_in_memory(r);
      UNROLL for (int i = 2 * r; i < V_TILE / 2; i += 4)
        *reinterpret_cast<float2*>(row + column_of(i) + lane_column()) = make_float2(o[i], o[i + 1]);
      *reinterpret_cast<RowState*>(row + V_TILE) = state[r];
    }
  }

  // Turns the next chunk's result into that of all so far.
  template <int N>
  DEVICE void fold_into(float (&o)[N], RowState (&state)[2]) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      if (!tile.has_output(p, slab + slab_row(r))) continue;
      const float* row = row_in_memory(r);
      const Fold fold(*reinterpret_cast<const RowState*>(row + V_TILE), state[r]);
      state[r] = fold.state;
      UNROLL for (int i = 2 * r; i < V_TILE / 2; i += 4) {
        const float2 so_far = *reinterpret_cast<const float2*>(row + column_of(i) + lane_column());
        o[i] = fold.of(so_far.x, o[i]);
        o[i + 1] = fold.of(so_far.y, o[i + 1]);
      }
    }
  }
};
