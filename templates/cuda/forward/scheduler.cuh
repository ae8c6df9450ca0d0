// ---- Scheduler ------------------------------------------------------------------------------------------------------
// The tiles of one batch entry, pack of heads and range of columns form a "strip". A tile's rank counts from the
// strip's last rows, which under a causal mask take longest.
struct TileIndex { u32 strip, rank; };

// Strips are taken `section` at a time, and within a section rank by rank. A small section's K and V stay in L2.
DEVICE TileIndex in_sections(u32 index, u32 strips, u32 row_tiles, u32 section) {
  const u32 first = index / (section * row_tiles) * section;
  const u32 width = min(section, strips - first);
  const u32 rest = index - first * row_tiles;
  return {first + rest % width, rest / width};
}

// A tile of one strip and its mirror image in the next form a pair. Under a plain causal mask all pairs cost the same,
// and a wave of them spans few strips. What the first `pairs` leave comes rank by rank, so the blocks finish together.
DEVICE TileIndex in_pairs(u32 index, u32 strips, u32 row_tiles, u32 pairs) {
  const u32 pair = min(index / 2, pairs);
  const u32 first = pair / row_tiles * 2;  // of the two strips
  const u32 taken = pair % row_tiles;      // pairs that came before in these two
  if (pair < pairs) return {first + index % 2, index % 2 ? taken : row_tiles - 1 - taken};

  // Strip `first` lacks its last `taken` ranks, and the next one as many of its first.
  auto tiles_before = [&](u32 rank) {
    return rank * (strips - first - 2) + min(rank, row_tiles - taken) + max(rank, taken) - taken;
  };
  const u32 rest = index - 2 * pairs;
  u32 rank = 0;
  for (u32 end = row_tiles; rank + 1 < end;) {  // bisection
    const u32 middle = (rank + end) / 2;
    if (tiles_before(middle) <= rest) rank = middle;
    else end = middle;
  }
  const u32 strip = rest - tiles_before(rank) + (rank >= row_tiles - taken);
  return {first + strip + (strip > 0 && rank < taken), rank};
}

// Where a strip's rows do not fill its tiles, a causal one starts p.early_queries before its sequence. The idle
// warpgroups are then those of the shortest tile, not of the longest.
DEVICE void place_tile(const Params& p, Tile& tile, u32 index, u32 strips, u32 row_tiles) {
  const TileIndex place = CAUSAL && !PACKED && p.pairs ? in_pairs(index, strips, row_tiles, p.pairs)
                                                       : in_sections(index, strips, row_tiles, min(u32(p.section), strips));
{% if additive %}
  const bool batch_shares_bias = p.mask_head && p.mask_row && !p.mask_batch;
{% else %}
  constexpr bool batch_shares_bias = false;
{% endif %}
  if (batch_shares_bias) {  // such tiles run together, for the L2
    tile.batch = place.strip / V_SPLITS % p.batch;
    tile.pack = place.strip / V_SPLITS / p.batch;
  } else {
    tile.batch = place.strip / V_SPLITS / p.packs;
    tile.pack = place.strip / V_SPLITS % p.packs;
  }
  tile.kv_head = u32(tile.pack) / p.packs_per_kv_head;
  tile.first_query = (row_tiles - 1 - place.rank) * (BLOCK_M >> pack_shift(p)) - (STARTS_EARLY ? p.early_queries : 0);
  tile.first_column = place.strip % V_SPLITS * V_TILE;
  tile.partial = -1;
}

// Work item number `item` of p.items. The first p.whole_tiles items are tiles. The other tiles, too few to fill the
// card, are each split into p.shares items along their keys. In a packed batch, a tile may lie beyond its sequence.
DEVICE Tile work_item(const Params& p, int item) {
  const bool split = SPLIT_KEYS && item >= p.whole_tiles;
  const u32 partial = item - p.whole_tiles;
  const u32 index = split ? p.whole_tiles + partial % p.split_tiles : item;
  Tile tile;
  place_tile(p, tile, index, p.batch * p.packs * V_SPLITS, p.row_tiles);
  tile.sequence = Sequence::of(p, tile.batch);
  tile.blocks = visible_blocks(p, tile, 0, BLOCK_M);
  if (split) {
    tile.partial = partial;
{% if batch_invariant %}
    tile.blocks = within_chunk(tile.blocks, p.shares - 1 - partial / p.split_tiles);
{% else %}
    tile.blocks = share_of(tile.blocks, partial / p.split_tiles, p.shares);
{% endif %}
  }
  return tile;
}

constexpr bool SCHEDULER_READS_MEMORY = RAGGED || MASKED;  // and so has to wait for the previous kernel

// Deals work to the blocks of a persistent grid: whole waves of pairs, then back and forth so that sorted costs even out.
struct Scheduler {
  int batch = 0, tiles_before = 0;  // how far the walk along a packed batch has come

  DEVICE bool next(const Params& p, u32 wave, Tile& tile) {
    const u32 item = dealt_item(p, wave);
    if (PACKED && !SPLIT_KEYS) return next_packed(p, item, tile);
    if (item >= p.items) return false;
    tile = work_item(p, item);
    return true;
  }

  static DEVICE u32 dealt_item(const Params& p, u32 wave) {
    const u32 pair = wave / 2 * gridDim.x + blockIdx.x;
    if (CAUSAL && pair < p.pairs) return 2 * pair + wave % 2;
    return wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

 private:
  // Numbers only the tiles that exist, so that every block gets its share of the long sequences.
  DEVICE bool next_packed(const Params& p, int item, Tile& tile) {
    for (const int strips = p.packs * V_SPLITS; batch < p.batch; ++batch) {
      const int row_tiles = ceil_div(Sequence::of(p, batch).queries << pack_shift(p), BLOCK_M);
      if (item < tiles_before + strips * row_tiles) {
        place_tile(p, tile, item - tiles_before, strips, row_tiles);
        tile.batch = batch;
        tile.sequence = Sequence::of(p, batch);
        tile.blocks = visible_blocks(p, tile, 0, BLOCK_M);
        return true;
      }
      tiles_before += strips * row_tiles;
    }
    return false;
  }
};
