// Hides the scores whose bit in the plan is 0. A thread's bits for a row and a span of keys are one word.
struct BooleanMask {
  static constexpr int WORDS = (BLOCK_N + SPAN - 1) / SPAN;
  static constexpr bool STRADDLES = SPAN % BLOCK_N && BLOCK_N % SPAN;  // a block may reach into one more span
  u32 first_word[2];  // of each row, counted from the start of the plan
  u32 fetched[2][WORDS + STRADDLES];

  DEVICE BooleanMask(const Params& p, const Tile& tile, const ThreadRows& rows) {
    const MaskPlan plan{p};
    UNROLL for (int r = 0; r < 2; ++r)
      first_word[r] = plan.bits(plan.slice(tile.batch, rows.head[r]), 0, rows.query[r]) - words(p) + lane() % 4;
  }

  DEVICE void fetch(const Params& p, int block) {
    const MaskPlan plan{p};
    UNROLL for (int word = 0; word < WORDS + STRADDLES; ++word) {
      const int span = u32(block * BLOCK_N) / SPAN + word;
      const u32 offset = (word ? min(span, plan.spans() - 1) : span) * u32(plan.span_words());
      UNROLL for (int r = 0; r < 2; ++r) fetched[r][word] = words(p)[first_word[r] + offset];
    }
  }

  template <int N>
  DEVICE void apply(float (&s)[N], int block) const {
    const u32 first_bit = u32(block * BLOCK_N) % SPAN / 4;
    UNROLL for (int i = 0; i < N; ++i) {
      const int bit = i / 4 * 2 + i % 2;
      const u32* from = fetched[row_of(i)] + bit / 32;
      const u32 word = STRADDLES ? __funnelshift_r(from[0], from[STRADDLES], first_bit) : from[0] >> first_bit;
      if (!(word & 1u << bit % 32)) s[i] = -INF;
    }
  }

 private:
  static DEVICE const u32* words(const Params& p) { return reinterpret_cast<const u32*>(p.mask_plan); }
};
