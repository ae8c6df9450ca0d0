// score -= slope * |position - key|
struct Alibi {
  float slope[2];

  DEVICE Alibi(const Params& p, const Tile& tile, const ThreadRows& rows, const Scale& scale) {
    UNROLL for (int r = 0; r < 2; ++r)
      slope[r] = __fdividef(LOG2_E * p.alibi_slopes[tile.batch * p.slope_stride + rows.head[r]], scale.unit[r]);
  }

  template <int N>
  DEVICE void apply(float (&s)[N], const ThreadRows& rows, int key) const {
    UNROLL for (int i = 0; i < N; ++i)
      s[i] -= slope[row_of(i)] * fabsf(float(rows.position[row_of(i)] - key) - column_of(i));
  }
};
