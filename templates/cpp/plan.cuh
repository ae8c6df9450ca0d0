// ---- Host: the division of work -------------------------------------------------------------------------------------
struct Card {
  int sms, l2_bytes, shared_per_block;
  i64 slots() const { return i64(sms) * BLOCKS_PER_SM; }  // blocks that run at once
};

// Cuts a call into work items: see Tile and work_item.
void divide(Params& p, i64 slots) {
  p.group = p.heads / p.kv_heads;
  auto packs = [&](int shift) { return divide_up(p.group, 1 << shift); };
  auto row_tiles = [&](int shift) { return divide_up(i64(p.seq) << shift, BLOCK_M); };
  int best = -1;  // the first of the packs that give the fewest tiles
  for (const int shift : PACK_SHIFTS) {
    const bool suits = shift == 0 || (PACK_HEADS && 1 << shift < 2 * p.group && BLOCK_M % (1 << shift) == 0);
    if (suits && (best < 0 || packs(shift) * row_tiles(shift) < packs(best) * row_tiles(best))) best = shift;
  }
  p.pack_shift = best;
  p.packs_per_kv_head = packs(best);
  p.packs = p.kv_heads * p.packs_per_kv_head;
  p.row_tiles = row_tiles(best);
  p.tile_rows = std::min<i64>(BLOCK_M, i64(p.seq) << p.pack_shift);

  const i64 tiles = i64(p.batch) * p.packs * V_SPLITS * p.row_tiles, left_over = tiles % slots;
  p.shares = 1;
  if (SPLIT_KEYS && left_over) {
    const i64 keys = std::min<i64>(p.kv_seq, i64(p.window_left) + p.window_right + BLOCK_M);
    const i64 most = std::min(MAX_SHARES, keys / std::max<i64>(MIN_SHARE_KEYS, BLOCK_N));
    p.shares = std::max<i64>(1, std::min(SPLIT_WAVES * slots / left_over, most));
    const i64 merge_keys = MERGE_KEYS + PARTIAL_KEYS * left_over * p.shares * p.tile_rows / BLOCK_M;
    if (SPLIT_WAVES == 1 && keys - keys / p.shares <= merge_keys) p.shares = 1;
  }
  p.split_tiles = p.shares > 1 ? left_over : 0;
  p.whole_tiles = tiles - p.split_tiles;
  p.items = p.whole_tiles + p.split_tiles * p.shares;
  p.section = 1;
}

i64 all_kv_heads(const Params& p) { return i64(p.batch) * p.kv_heads; }

// Heads of K and V that take a third of L2, and at least one.
i64 heads_in_l2(const Params& p, const Card& card) {
  return std::max<i64>(1, card.l2_bytes / 3 / (i64(p.kv_seq) * (DIM * QK_ELEMENT + V_DIM * V_ELEMENT)));
}

// For in_pairs: whole waves. They leave most of a wave to even out the end, or as much as stays in L2.
int pairs(const Params& p, const Card& card) {
  const i64 total = (i64(p.whole_tiles) + p.split_tiles) / p.row_tiles / 2 * p.row_tiles, slots = card.slots();
  const i64 left = std::max(9 * slots / 10, total * heads_in_l2(p, card) / all_kv_heads(p));
  return std::max<i64>(0, total - left) / slots * slots;
}

// A section for in_sections: equally large ones, each with K and V that stay in L2.
int strips_in_l2(const Params& p, const Card& card) {
  const i64 kv_heads = all_kv_heads(p), sections = divide_up(kv_heads, heads_in_l2(p, card));
  return divide_up(kv_heads, sections) * p.packs_per_kv_head * V_SPLITS;
}

constexpr size_t PARTIAL_ROW_BYTES = V_TILE * sizeof(float) + sizeof(RowState);
size_t workspace_bytes(const Params& p) { return PARTIAL_ROW_BYTES * p.split_tiles * p.shares * p.tile_rows; }
size_t most_workspace_bytes(const Card& card) { return PARTIAL_ROW_BYTES * SPLIT_WAVES * card.slots() * BLOCK_M; }
