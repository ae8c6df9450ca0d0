// ---- The mask's plan ------------------------------------------------------------------------------------------------
// For each cell of 16 queries by 16 keys, whether it has a visible and a masked score; and for a boolean mask, a bit
// for each score. tunekit/kernels/mask_plan.py has the format. A "slice" is one batch entry and head of the mask.
constexpr int CELL = 16, SPAN = 128;  // the flags and bits of a span of keys lie together

struct Cover {
  bool visible = false;  // some score is true, or not -inf
  bool masked = false;   // some score is false, or not 0
};

// A second set of flags tells how low an additive mask is: see faint_scores.cuh.
struct Strength {
  bool above_faint = false;  // some score is
  bool ordinary = false;     // in some cell, every row has such a score
};

struct MaskPlan {
  const Params& p;

  // The sizes of the axes along which the mask varies, and 1 for the others.
  DEVICE int batches() const { return p.mask_batch ? p.batch : 1; }
  DEVICE int heads() const { return p.mask_head ? p.heads : 1; }
  DEVICE int rows() const { return p.mask_row ? p.seq : 1; }
  DEVICE int row_cells() const { return ceil_div(rows(), CELL); }
  DEVICE int spans() const { return ceil_div(p.kv_seq, SPAN); }

  DEVICE int slice(int batch, int head) const { return (p.mask_batch ? batch * heads() : 0) + (p.mask_head ? head : 0); }
  DEVICE int row(int query) const { return clamp(query, 0, rows() - 1); }

  // What one set of flags takes. Behind the first lie a boolean mask's bits, or an additive one's second set.
  DEVICE i64 set_bytes() const { return 2 * i64(batches() * heads()) * spans() * row_cells() + 255 & ~255ll; }

  DEVICE const unsigned short* flags(int slice, int span, int row_cell, int set = 0) const {
    const unsigned short* first = reinterpret_cast<const unsigned short*>(p.mask_plan + set * set_bytes());
    return first + (i64(slice) * spans() + span) * row_cells() + row_cell;
  }

  // The four words of a query's bits for a span. Those of the next span lie `span_words` further on.
  DEVICE const u32* bits(int slice, int span, int query) const {
    const u32* first = reinterpret_cast<const u32*>(p.mask_plan + set_bytes());
    return first + 4 * ((i64(slice) * spans() + span) * rows() + row(query));
  }
  DEVICE i64 span_words() const { return 4ll * rows(); }

  // Of the cells that the queries and keys [first, end) touch. What lies beyond the mask counts as neither.
  DEVICE Cover cover(int slice, int first_query, int end_query, int first_key, int end_key, bool skips_faint) const {
    const u32 found = union_of_flags(0, slice, first_query, end_query, first_key, end_key);
    if (skips_faint) return {strength(slice, first_query, end_query, first_key, end_key).above_faint, found > 0xff};
    return {(found & 0xff) != 0, found > 0xff};
  }
  DEVICE Strength strength(int slice, int first_query, int end_query, int first_key, int end_key) const {
    const u32 found = union_of_flags(1, slice, first_query, end_query, first_key, end_key);
    return {(found & 0xff) != 0, found > 0xff};
  }

  DEVICE u32 union_of_flags(int set, int slice, int first_query, int end_query, int first_key, int end_key) const {
    if (end_query <= 0 || first_query >= p.seq) return 0;
    const int first_cell = u32(first_key) / CELL;
    const int end_cell = ceil_div(min(end_key, p.kv_seq), CELL);
    u32 found = 0;
    for (int span = u32(first_cell) / 8; 8 * span < end_cell; ++span) {
      const u32 from_first = 0xff << max(first_cell - 8 * span, 0);
      const u32 before_end = (1 << min(end_cell - 8 * span, 8)) - 1;
      for (int row_cell = row(first_query) / CELL; row_cell <= row(end_query - 1) / CELL; ++row_cell)
        found |= *flags(slice, span, row_cell, set) & (from_first & before_end) * 0x101;
    }
    return found;
  }
};
