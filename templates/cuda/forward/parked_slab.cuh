// The result of a slab's chunks so far. Registers have no room for it, so it waits in the thread block's own partial
// result. Each thread reads what it wrote itself, so that lies eight columns at a time, for a warp to move whole lines.
class ParkedSlab {
  const Params& p;
  const Tile& tile;
  const int slab;

  DEVICE float* memory() const {
    const int own_partial = (PAGED ? 0 : p.items - p.whole_tiles) + blockIdx.x;  // one that no share uses
    return partial_row(p, own_partial, 0);
  }
  // Of the accumulator's elements i and i + 1.
  DEVICE float2& pair(int i) const {
    return reinterpret_cast<float2*>(memory())[(i / 4 * p.tile_rows + slab + slab_row(row_of(i))) * 4 + lane() % 4];
  }
  DEVICE RowState& state_of(int r) const {
    return reinterpret_cast<RowState*>(memory() + p.tile_rows * V_TILE)[slab + slab_row(r)];
  }

 public:
  DEVICE ParkedSlab(const Params& p, const Tile& tile, int slab) : p(p), tile(tile), slab(slab) {}

  template <int N>
  DEVICE void store(const float (&o)[N], const RowState (&state)[2]) const {
    __syncwarp();  // a row's four threads share its state
    UNROLL for (int r = 0; r < 2; ++r) {
      if (!tile.has_output(p, slab + slab_row(r))) continue;
      UNROLL for (int i = 2 * r; i < V_TILE / 2; i += 4) pair(i) = make_float2(o[i], o[i + 1]);
      state_of(r) = state[r];
    }
  }

  // Turns the next chunk's result into that of all so far.
  template <int N>
  DEVICE void fold_into(float (&o)[N], RowState (&state)[2]) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      if (!tile.has_output(p, slab + slab_row(r))) continue;
      const Fold fold(state_of(r), state[r]);
      state[r] = fold.state;
      UNROLL for (int i = 2 * r; i < V_TILE / 2; i += 4) {
        const float2 so_far = pair(i);
        o[i] = fold.of(so_far.x, o[i]);
        o[i + 1] = fold.of(so_far.y, o[i + 1]);
      }
    }
  }
};
