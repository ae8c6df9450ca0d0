// ---- Spare rows -----------------------------------------------------------------------------------------------------
// The rows of a packed result that belong to no sound sequence. They get zeros, or NaN if some sequence is unsound.
enum class Side { queries, keys };

// The work of one warp, which is number `warp` of `warps`.
template <Side SIDE>
class SpareRows {
  const Params& p;
  const int warp, warps;

 public:
  const bool has_faults = find_faults();

  DEVICE SpareRows(const Params& p, int warp, int warps) : p(p), warp(warp), warps(warps) {}

  template <class Fill>
  DEVICE void for_each(Fill fill) const {
    // Sound sequences leave no gap, so that only the rows around them need be looked at.
    const int first = has_faults ? 0 : extent(0).start;
    const int owned = has_faults ? 0 : extent(p.batch - 1).end() - first;
    _Pragma("unroll 1") for (int index = warp; index < (SIDE == Side::keys ? p.kv_rows : p.q_rows) - owned; index += warps) {
      const int row = index < first ? index : index + owned;
      if (!has_faults || !is_owned(row)) fill(row);
    }
  }

  // One row of each head.
  template <int COLUMNS>
  DEVICE void fill_row(unsigned short* row, i64 head_stride, int heads) const {
    const u32 pair = has_faults ? 0x7fff7fff : 0;  // NaN in both 16-bit types
    _Pragma("unroll 1") for (u32 i = lane(); i < heads * (COLUMNS / 8); i += 32)
      reinterpret_cast<uint4*>(row + i / (COLUMNS / 8) * head_stride)[i % (COLUMNS / 8)] = {pair, pair, pair, pair};
  }

 private:
  DEVICE Extent extent(int batch) const {
    const Sequence sequence = Sequence::of(p, batch);
    return SIDE == Side::keys ? Extent{sequence.kv_start, sequence.keys} : Extent{sequence.q_start, sequence.queries};
  }

  DEVICE bool find_faults() const {
    bool found = false;
    _Pragma("unroll 2") for (int batch = lane(); batch < p.batch; batch += 32) found |= !Sequence::is_sound(p, batch);
    return __any_sync(ALL_LANES, found);
  }

  DEVICE bool is_owned(int row) const {
    bool found = false;
    _Pragma("unroll 1") for (int batch = lane(); batch < p.batch; batch += 32) found |= extent(batch).holds(row);
    return __any_sync(ALL_LANES, found);
  }
};

constexpr u32 MOST_FILLING_BLOCKS = 128;  // each reads all the offsets
