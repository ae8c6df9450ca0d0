// ---- The walk along a tile's blocks ---------------------------------------------------------------------------------
// The rows of K or V, for `Reader`. With no mask, each block follows the one before.
struct KeyRows {
  const unsigned short* next;
  int rows_left;

  DEVICE KeyRows(const Params&, const Tile& tile, const unsigned short* column, int row, i64 stride) {
    const int first = tile.blocks.first * BLOCK_N;
    next = column + (tile.sequence.kv_start + first + row) * stride;
    rows_left = min(tile.sequence.keys, tile.blocks.last * BLOCK_N) - first;
  }

  DEVICE void enter_block(i64) {}
  DEVICE void leave_block(i64 stride) {
    next += BLOCK_N * stride;
    rows_left -= BLOCK_N;
  }
};
