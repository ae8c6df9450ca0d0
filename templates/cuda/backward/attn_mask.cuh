// ---- attn_mask ------------------------------------------------------------------------------------------------------
DEVICE bool bias_is_staged(const Params& p) { return STAGES_BIAS && p.bias_has_map && reinterpret_cast<u64>(p.mask) % 16 == 0; }

// The mask at a thread's two keys, which are 8 apart, and at its queries, which are `query` + column_of(i).
struct MaskReader {
  const Params& p;
  const int batch, head, query, key;

  // A boolean mask: both keys' bits lie in one word of the plan.
  template <int N>
  DEVICE void hide(float (&s)[N]) const {
    const MaskPlan plan{p};
    const u32* words = plan.bits(plan.slice(batch, head), min(key, p.kv_seq - 1) / SPAN, 0) + key / 2 % 4;
    const u32 bit = 1u << (key % SPAN / 8 * 2 + key % 2);
    UNROLL for (int i = 0; i < N; ++i) {
      const u32 word = __ldg(words + 4 * min(query + column_of(i), plan.rows() - 1));
      if (!(word & bit << 2 * row_of(i))) s[i] = -INF;
    }
  }

  // An additive one, for accumulator element i.
  DEVICE float bias(int i) const {
    const MaskElement* row = mask_row(p, batch, head, min(query + column_of(i), p.seq - 1));
    return widen(__ldg(row + min(key + 8 * row_of(i), p.kv_seq - 1) * p.mask_key));
  }

  // Adds it to exponents. `staged` is the warpgroup's 64 keys of the block, in swizzled rows of 128 bytes.
  template <int N>
  DEVICE void add(float (&s)[N], const char* staged) const {
    if (bias_is_staged(p)) {
      const u32 piece = threadIdx.x / 32 % 4 * 2 + lane() / 8 % 2;
      const u32 row = shared_address(staged) + (lane() / 16 * 8 + lane() % 8) * 128 + (piece ^ lane() % 8) * 16;
      UNROLL for (int first = 0; first < N; first += 8) {
        u32 pairs[4];
        load_transposed(pairs, row + column_of(first) * 128);
        UNROLL for (int i = 0; i < 8; ++i) s[first + i] = fmaf(i % 2 ? unpack(pairs[i / 2]).y : unpack(pairs[i / 2]).x, LOG2_E, s[first + i]);
      }
    } else if (p.mask_row == 0) {
      const float of_key[2] = {bias(0), bias(2)};
      UNROLL for (int i = 0; i < N; ++i) s[i] = fmaf(of_key[row_of(i)], LOG2_E, s[i]);
    } else {
      UNROLL for (int i = 0; i < N; ++i) s[i] = fmaf(bias(i), LOG2_E, s[i]);
    }
  }
};
