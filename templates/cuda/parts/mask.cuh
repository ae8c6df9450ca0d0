// ---- Scores and mask ------------------------------------------------------------------------------------------------
// Turns one slab's products q.k into scores, in place. The scores stay in a positive unit of their own,
//     score * log2(e) = (s - BIAS) * unit,
// so that the softmax applies the scale in the multiply-add that it needs anyway.
struct Mask {
  float scale[2], unit[2], slope[2];
  int position[2], keys;
  Blocks unmasked;

  DEVICE Mask(const Params& p, const Tile& tile, int slab) : keys(tile.sequence.keys) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = slab + slab_row(r), head = tile.head(p, row);
      position[r] = tile.sequence.position(p, tile.query(p, row));
      scale[r] = p.scale;
      if (QK_8BIT && p.q_scale) scale[r] *= p.q_scale[head * p.q_scale_stride];
      if (QK_8BIT && p.k_scale) scale[r] *= p.k_scale[tile.kv_head * p.k_scale_stride];
      unit[r] = LOG2_E * (SOFTCAP ? p.softcap : is_unit(scale[r]) ? scale[r] : 1.f);
      // Biased scores are whole numbers, which a sign can multiply, but not a fraction.
      if (BIASED && is_unit(-scale[r])) unit[r] = LOG2_E * -scale[r], scale[r] = -1;
      if (SOFTCAP) scale[r] = __fdividef(scale[r], p.softcap);
      if (ALIBI) slope[r] = __fdividef(LOG2_E * p.alibi_slopes[tile.batch * p.slope_stride + head], unit[r]);
    }
    unmasked = unmasked_blocks(p, tile, slab, 16);
    const bool units = is_unit(scale[0]) && is_unit(scale[1]);
    if (!SOFTCAP && !(QK_8BIT ? __all_sync(ALL_LANES, units) : units)) mask_every_block();
  }

  DEVICE void mask_every_block() { unmasked.last = 0; }

  template <int N>
  DEVICE void apply(const Params& p, float (&s)[N], int block) const {
    const int key = block * BLOCK_N + lane_column();
    if (SOFTCAP) {
      UNROLL for (int i = 0; i < N; ++i) s[i] = fast_tanh(s[i] * scale[row_of(i)]);
    }
    if (block >= unmasked.last || (WINDOW && block < unmasked.first)) {
      if (!SOFTCAP && !(is_unit(scale[0]) && is_unit(scale[1]))) {
        UNROLL for (int i = 0; i < N; ++i) {
          const float factor = is_unit(scale[row_of(i)]) ? 1.f : scale[row_of(i)];
          s[i] = BIASED ? fmaf(s[i] - BIAS, factor, BIAS) : s[i] * factor;
        }
      }
      UNROLL for (int i = 0; i < N; ++i) {
        const int first = first_key(p, position[row_of(i)]) - key, end = end_key(p, keys, position[row_of(i)]) - key;
        if (column_of(i) >= end || (WINDOW && column_of(i) < first)) s[i] = -INF;
      }
    }
    if (ALIBI) {
      UNROLL for (int i = 0; i < N; ++i)
        s[i] -= slope[row_of(i)] * fabsf(float(position[row_of(i)] - key) - column_of(i));
    }
  }

 private:
  // A negative, zero or vanishing scale cannot be the unit. It is multiplied in, on the masked blocks' path.
  static DEVICE bool is_unit(float scale) { return scale > 1e-20f; }
};
