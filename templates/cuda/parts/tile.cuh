// ---- Tiles and lengths ----------------------------------------------------------------------------------------------
// One sequence of the batch. The starts are its first rows in packed tensors, and 0 otherwise.
struct Sequence {
  int queries, keys, q_start, kv_start;

  static DEVICE Sequence of(const Params& p, int batch) {
    if (PACKED) {  // the host never sees the offsets, so they are kept within the tensors here
      const int q_start = clamp(p.q_lengths[batch], 0, p.q_rows);
      const int q_end = clamp(p.q_lengths[batch + 1], q_start, p.q_rows);
      const int kv_start = clamp(p.kv_lengths[batch], 0, p.kv_rows);
      const int kv_end = clamp(p.kv_lengths[batch + 1], kv_start, p.kv_rows);
      return {q_end - q_start, kv_end - kv_start, q_start, kv_start};
    }
    return {PADDED && p.q_lengths ? clamp(p.q_lengths[batch], 0, p.seq) : p.seq,
            PADDED && p.kv_lengths ? clamp(p.kv_lengths[batch], 0, p.kv_seq) : p.kv_seq, 0, 0};
  }
  DEVICE int position(const Params& p, int query) const { return query + (p.bottom_right ? keys - queries : 0); }
  // Rows of the output to write: those of a padded batch beyond `queries` get zeros.
  // The workspace of split keys has no room for a packed sequence that is longer than was declared.
  DEVICE int output_rows(const Params& p) const { return !PACKED ? p.seq : SPLIT_KEYS ? min(queries, p.seq) : queries; }
};

// The key blocks first, ..., last - 1.
struct Blocks {
  int first, last;
  DEVICE bool empty() const { return first >= last; }
};

// With PACK_HEADS, a "pack" of query heads that share their K and V also shares a tile: each query takes
// 2^pack_shift consecutive rows, of which the first pack_size are its heads. Without, a pack is one head.
DEVICE int pack_shift(const Params& p) { return PACK_HEADS ? p.pack_shift : 0; }
DEVICE int pack_size(const Params& p) { return PACK_HEADS ? p.pack_size : 1; }

constexpr bool LEADS = CAUSAL && !RAGGED;  // a tile's first rows may lie before its sequence: see place_tile

struct Tile {
  int batch, pack, kv_head, first_query, first_column;
  int partial;  // with split keys, where in the workspace this share's result goes; -1 for a whole tile
  Blocks blocks;
  Sequence sequence;

  DEVICE int query(const Params& p, int row) const { return first_query + (row >> pack_shift(p)); }
  DEVICE int head_in_pack(const Params& p, int row) const { return row & ((1 << pack_shift(p)) - 1); }
  // An idle row names its pack's last head, so that it is always safe to read a head's data.
  DEVICE int head(const Params& p, int row) const {
    return pack * pack_size(p) + min(head_in_pack(p, row), pack_size(p) - 1);
  }
  DEVICE bool has_output(const Params& p, int row) const {
    return head_in_pack(p, row) < pack_size(p) && (!LEADS || query(p, row) >= 0) &&
           query(p, row) < sequence.output_rows(p);
  }
  DEVICE bool is_padding(const Params& p, int row) const { return PADDED && query(p, row) >= sequence.queries; }
};
