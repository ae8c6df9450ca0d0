// Hides the scores that a BlockMask does not show.
struct BooleanMask {
  const Tile& tile;
  const Line lines[2];
  MaskBits<BLOCK_N> bits;
  bool shows[BLOCK_N / 2 / RUN_SCORES];  // for `LateMask`

  DEVICE BooleanMask(const Params& p, const Tile& tile, const ThreadRows& rows)
      : tile(tile), lines{Line::of(p, rows.head[0], rows.query[0]), Line::of(p, rows.head[1], rows.query[1])} {}

  DEVICE void fetch(const Params& p, int block) {
    bits.fetch(p, tile.batch, lines, block * BLOCK_N);
    if (MASKS_LATE) UNROLL for (int i = 0; i < BLOCK_N / 2; i += RUN_SCORES) shows[i / RUN_SCORES] = bits.shows_any(i, i + RUN_SCORES);
  }
  DEVICE void apply(float (&s)[BLOCK_N / 2], int) const { bits.hide(s); }
};

// A mask that the softmax applies, run by run, so that it spends nothing on the runs that a warp does not see at all.
// Most are such in a 2-D neighbourhood.
struct LateMask {
  const BooleanMask& mask;
  const bool is_pending;

  DEVICE bool shows(int first) const { return mask.shows[first / RUN_SCORES]; }
  DEVICE void apply(float (&s)[BLOCK_N / 2], int first, int end) const { mask.bits.hide(s, first, end); }
};
