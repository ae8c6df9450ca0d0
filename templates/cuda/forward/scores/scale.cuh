// Scores stay in a positive unit of their own,
//     score * log2(e) = (s - MAGIC) * unit,
// so that the softmax applies the scale in the multiply-add that it needs anyway.
struct Scale {
  float factor[2];  // of q.k
  float unit[2];

  DEVICE Scale(const Params& p, const Tile& tile, const ThreadRows& rows) {
    UNROLL for (int r = 0; r < 2; ++r) {
      factor[r] = p.scale;
      if (QK_8BIT && p.q_scale) factor[r] *= p.q_scale[rows.head[r] * p.q_scale_stride];
      if ((QK_8BIT || KV_8BIT) && p.k_scale) factor[r] *= p.k_scale[tile.kv_head * p.k_scale_stride];
      unit[r] = LOG2_E * (NATURAL_UNITS ? 1.f : SOFTCAP ? p.softcap : can_be_unit(factor[r]) ? factor[r] : 1.f);
      // Scores with MAGIC in them are whole numbers, which a sign can multiply, but not a fraction.
      if (USES_MAGIC && can_be_unit(-factor[r])) {
        unit[r] = LOG2_E * -factor[r];
        factor[r] = -1;
      }
    }
  }

  // A negative, zero or vanishing factor cannot be the unit, and has to be multiplied in, unless another step
  // does that anyway.
  DEVICE bool is_accounted_for() const {
    return NATURAL_UNITS || SOFTCAP || (can_be_unit(factor[0]) && can_be_unit(factor[1]));
  }

  template <int N>
  DEVICE void multiply_in(float (&s)[N]) const {
    UNROLL for (int i = 0; i < N; ++i) {
      const float rest = can_be_unit(factor[row_of(i)]) ? 1.f : factor[row_of(i)];
      s[i] = USES_MAGIC ? fmaf(s[i] - MAGIC, rest, MAGIC) : s[i] * rest;
    }
  }

 private:
  static DEVICE bool can_be_unit(float factor) { return factor > 1e-20f; }
};
