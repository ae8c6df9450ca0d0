// ---- Faint scores ---------------------------------------------------------------------------------------------------
// Many additive masks hide a key with a finite number, such as the lowest or -1e9. That is as good as -inf, but only in
// a row that also sees an ordinary key. So the queries `top` to `bottom` leave such faint scores out only if, for each
// 16 of them, some cell has an ordinary score in every row, among keys that neither the lengths, causality nor the
// window hide from any of them.
struct CommonKeys {
  const Params& p;
  int first, end;

  DEVICE CommonKeys(const Params& p, const Sequence& sequence, int top, int bottom) : p(p) {
    first = ceil_div(min(first_key(p, sequence.position(p, bottom)), p.kv_seq), CELL) * CELL;
    const int seen = end_key(p, sequence.keys, sequence.position(p, top));
    end = seen == p.kv_seq ? seen : seen / CELL * CELL;
  }

  // A whole warp asks this of one cell of rows.
  DEVICE bool outweigh_faint_scores(int slice, int row_cell) const {
    const int query = row_cell * CELL;
    for (int from = first; from < end; from += 32 * SPAN) {
      const int key = from + lane() * SPAN;
      const bool here = key < end && MaskPlan{p}.strength(slice, query, query + 1, key, min(key + SPAN, end)).ordinary;
      if (__any_sync(ALL_LANES, here)) return true;
    }
    return false;
  }
};
