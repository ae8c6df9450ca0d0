// ---- BlockMask ------------------------------------------------------------------------------------------------------
// The mask at a thread's two keys, which are 8 apart, and at its queries, which are `query` + column_of(i).
struct MaskReader {
  const Params& p;
  const int batch, head, query, key;

  DEVICE void hide(float (&s)[BLOCK_M / 2]) const {
    const Line lines[2] = {Line::of(p, head, key), Line::of(p, head, key + 8)};
    MaskBits<BLOCK_M> bits;
    bits.fetch(p, batch, lines, query - lane_column());
    bits.hide(s);
  }
};

DEVICE bool mask_shows(const Params& p, int batch, int head, int query, int key) {
  const Line line = {head, key};
  const BlockState state = line.state(p, batch, query);
  return state == BlockState::partial ? line.allows(p, batch, query) : state == BlockState::full;
}
