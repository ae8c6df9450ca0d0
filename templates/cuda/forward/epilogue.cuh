// ---- Epilogue -------------------------------------------------------------------------------------------------------
// What the softmax knows of one row. A row that saw no key has sum 0.
struct __align__(16) RowState {
  float top, sum, unit;
  float sink;  // with SINKS, a logit that joins the denominator. `sum` leaves it out, so shares can be added up

  static DEVICE RowState of(const Params& p, int head, float top, float sum, float unit) {
    return {top, sum, unit, SINKS ? p.sinks[head] : 0.f};
  }

  DEVICE float inverse_sum() const {
    if (sum == 0) return 0.f;
    return __fdividef(1.f, SINKS ? sum * (1 + __expf(sink - keys_lse())) : sum);
  }

  DEVICE float lse() const {
    if (!SINKS) return keys_lse();
    if (sum == 0) return sink;
    return fmaxf(sink, keys_lse()) + __logf(1 + __expf(-fabsf(sink - keys_lse())));
  }

 private:
  DEVICE float keys_lse() const {
    if (sum == 0) return -INF;
    return NATURAL_UNITS ? fmaf(LN_2, __log2f(sum), top) : __fmul_rn(LN_2, fmaf(top, unit, __log2f(sum)));
  }
};

// Two neighbouring output elements. Padding may hold NaN, so its zeros are chosen, not multiplied out.
DEVICE u32 output_pair(float low, float high, float inverse_sum, bool padding) {
  return padding ? 0 : pack(low * inverse_sum, high * inverse_sum);
}

DEVICE unsigned short* output_row(const Params& p, const Tile& tile, int row) {
  return p.out + tile.batch * p.out_batch + tile.head(p, row) * p.out_head +
         (tile.sequence.q_start + tile.query(p, row)) * p.out_row + tile.first_column;
}

DEVICE void store_lse(const Params& p, const Tile& tile, int row, const RowState& state) {
  if (!p.lse || tile.first_column || !tile.has_output(p, row)) return;
  const i64 head = (PACKED ? 0 : i64(tile.batch) * p.heads) + tile.head(p, row);
  p.lse[head * p.q_rows + tile.sequence.q_start + tile.query(p, row)] = tile.is_padding(p, row) ? -INF : state.lse();
}

// The workspace has, for each partial result and row, V_TILE unnormalised columns and then the row's state.
DEVICE float* partial_row(const Params& p, int partial, int row) {
  constexpr int PADDING = V_TILE > 256 ? 4 : 0;  // the widest rows start at whole sectors
  return p.workspace + (i64(partial) * p.tile_rows + row) * (V_TILE + sizeof(RowState) / sizeof(float) + PADDING);
}

// Stores a slab straight from its registers: the output, or a share's partial result for `merge`.
template <int N>
DEVICE void store_slab(const Params& p, const Tile& tile, int slab, const float (&o)[N], const RowState (&state)[2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = slab + slab_row(r);
    if (!tile.has_output(p, row)) continue;
    if (tile.is_share()) {
      float* to = partial_row(p, tile.partial, row);
      UNROLL for (int i = 2 * r; i < V_TILE / 2; i += 4)
        *reinterpret_cast<float2*>(to + column_of(i) + lane_column()) = make_float2(o[i], o[i + 1]);
      if (lane_column() == 0) *reinterpret_cast<RowState*>(to + V_TILE) = state[r];
    } else {
      unsigned short* to = output_row(p, tile, row) + lane_column();
      const float inverse_sum = state[r].inverse_sum();
      UNROLL for (int i = 2 * r; i < V_TILE / 2; i += 4)
        if (tile.has_column(column_of(i)))
          *reinterpret_cast<u32*>(to + column_of(i)) = output_pair(o[i], o[i + 1], inverse_sum, tile.is_padding(p, row));
      if (lane_column() == 0) store_lse(p, tile, row, state[r]);
    }
  }
}
