// Zeroes the weights that dropout drops, after the softmax has summed them. A thread keeps the product of the row's
// and the place's word for its two rows and two places. The words of a block's groups of 8 keys are shared out among
// the lanes that have one head: the whole warp, or with PACK_HEADS the four lanes of a row.
struct DroppedWeights {
  static constexpr int GROUPS = BLOCK_N / 8, LANES = PACK_HEADS ? 4 : 32, HEADS = PACK_HEADS ? 2 : 1;
  Dropout heads[HEADS];
  u32 own_words[2][2];

  DEVICE DroppedWeights(const Params& p, const Tile& tile, const ThreadRows& rows) {
    UNROLL for (int r = 0; r < HEADS; ++r) heads[r] = Dropout::of(p.dropout_seed, tile.batch, rows.head[r]);
    UNROLL for (int i = 0; i < 4; ++i) {
      const Dropout& head = heads[row_of(i) % HEADS];
      own_words[row_of(i)][i % 2] = head.row_word(rows.query[row_of(i)]) * head.place_word(lane_column() + i % 2);
    }
  }

  DEVICE void apply(const Params& p, u32 (&weights)[BLOCK_N / 4], int block) const {
    const u32 threshold = Dropout::threshold(p.dropout);
    UNROLL for (int first = 0; first < GROUPS; first += LANES) {
      u32 computed[HEADS];
      UNROLL for (int r = 0; r < HEADS; ++r) computed[r] = heads[r].group_word(block * GROUPS + first + lane() % LANES);
      UNROLL for (int group = first; group < GROUPS && group < first + LANES; ++group) {
        u32 group_word;
        UNROLL for (int r = 0; r < 2; ++r) {
          if (r < HEADS) group_word = __shfl_sync(ALL_LANES, computed[r], group - first, LANES);
          u32& pair = weights[2 * group + r];
          if (own_words[r][0] * group_word < threshold) pair &= 0xffff0000;
          if (own_words[r][1] * group_word < threshold) pair &= 0x0000ffff;
        }
      }
    }
  }
};
