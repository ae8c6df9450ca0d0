// ---- Block range ----------------------------------------------------------------------------------------------------
// The blocks in which some of `rows` rows of a tile, from `row` on, see some key.
DEVICE Blocks visible_blocks(const Params& p, const Tile& tile, int row, int rows) {
  const Sequence& sequence = tile.sequence;
  const int top = STARTS_EARLY ? max(tile.query(p, row), 0) : tile.query(p, row);
  const int bottom = min(tile.query(p, row + rows - 1), sequence.queries - 1);
  const int first = first_key(p, sequence.position(p, top));
  const int end = end_key(p, sequence.keys, sequence.position(p, bottom));
  if (top > bottom || first >= end) return {0, 0};
  return {int(u32(first) / BLOCK_N), ceil_div(end, BLOCK_N)};
}

// The blocks in which all of those rows see every key, and which therefore need no mask.
DEVICE Blocks unmasked_blocks(const Params& p, const Tile& tile, int row, int rows) {
  const Sequence& sequence = tile.sequence;
  const int first = first_key(p, sequence.position(p, tile.query(p, row + rows - 1)));
  const int end = end_key(p, sequence.keys, sequence.position(p, tile.query(p, row)));
  return {ceil_div(first, BLOCK_N), int(u32(end) / BLOCK_N)};
}

// Share number `share` of `shares` nearly equal ones.
DEVICE Blocks share_of(Blocks blocks, int share, int shares) {
  const u32 count = blocks.last - blocks.first;
  const int each = count / shares, extra = count % shares;
  const int first = blocks.first + share * each + min(share, extra);
  return {first, first + each + (share < extra)};
}
