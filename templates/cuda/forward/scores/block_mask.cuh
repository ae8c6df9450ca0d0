// Hides the scores that a BlockMask does not show.
struct BooleanMask {
  const Tile& tile;
  const Line lines[2];
  MaskBits<BLOCK_N> bits;

  DEVICE BooleanMask(const Params& p, const Tile& tile, const ThreadRows& rows)
      : tile(tile), lines{Line::of(p, rows.head[0], rows.query[0]), Line::of(p, rows.head[1], rows.query[1])} {}

  DEVICE void fetch(const Params& p, int block) { bits.fetch(p, tile.batch, lines, block * BLOCK_N); }
  DEVICE void apply(float (&s)[BLOCK_N / 2], int block) const { bits.hide(s, block * BLOCK_N); }
};
