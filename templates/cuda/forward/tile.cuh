// ---- Tiles ----------------------------------------------------------------------------------------------------------
// With PACK_HEADS, a "pack" of query heads that share their K and V also shares a tile: each query takes
// 2^pack_shift consecutive rows, one for each head. A group's last pack may have idle rows. Without, a pack is one head.
DEVICE int pack_shift(const Params& p) { return PACK_HEADS ? p.pack_shift : 0; }

constexpr bool STARTS_EARLY = CAUSAL && !RAGGED;  // a tile's first rows may lie before its sequence: see place_tile

struct Tile {
  int batch, pack, kv_head, first_query;
{% if paged %}
  short first_column;
  bool has_bad_page;  // the loader of K has met a page number outside the pool
{% else %}
  int first_column;
{% endif %}
  int partial;  // with split keys, where in the workspace this share's result goes; -1 for a whole tile
  Blocks blocks;
  Sequence sequence;

  DEVICE bool is_share() const { return SPLIT_KEYS && partial >= 0; }
  DEVICE int query(const Params& p, int row) const { return first_query + (row >> pack_shift(p)); }
  DEVICE int head_in_group(const Params& p, int row) const {
    return (pack - kv_head * p.packs_per_kv_head << p.pack_shift) + (row & (1 << p.pack_shift) - 1);
  }
  DEVICE bool has_head(const Params& p, int row) const { return !PACK_HEADS || head_in_group(p, row) < p.group; }
  // An idle row names its pack's last head, so that it is always safe to read a head's data.
  DEVICE int head(const Params& p, int row) const {
    return PACK_HEADS ? kv_head * p.group + min(head_in_group(p, row), p.group - 1) : pack;
  }

  // The sequence's rows in the output. Those of a padded batch beyond its queries get zeros.
  DEVICE int output_rows(const Params& p) const { return PACKED ? sequence.queries : p.seq; }
  DEVICE bool has_output(const Params& p, int row) const {
    return has_head(p, row) && (!STARTS_EARLY || query(p, row) >= 0) && query(p, row) < output_rows(p);
  }
  // The last part of a split V may have fewer than V_TILE columns.
  DEVICE bool has_column(int column) const { return V_SPLITS * V_TILE == V_DIM || first_column + column < V_DIM; }
  DEVICE bool is_padding(const Params& p, int row) const { return PADDED && query(p, row) >= sequence.queries; }
};
