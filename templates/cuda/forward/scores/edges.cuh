// Hides the keys beyond the sequence's end, the causal diagonal and the window.
struct Edges {
  int keys;
  Blocks unmasked;

  DEVICE Edges(const Params& p, const Tile& tile, int slab)
      : keys(tile.sequence.keys), unmasked(unmasked_blocks(p, tile, slab, 16)) {}

  DEVICE void mask_every_block() { unmasked.last = 0; }
  DEVICE bool cut(int block) const { return block >= unmasked.last || (WINDOW && block < unmasked.first); }

  template <int N>
  DEVICE void apply(const Params& p, float (&s)[N], const ThreadRows& rows, int key) const {
    UNROLL for (int i = 0; i < N; ++i) {
      const int first = first_key(p, rows.position[row_of(i)]) - key;
      const int end = end_key(p, keys, rows.position[row_of(i)]) - key;
      if (column_of(i) >= end || (WINDOW && column_of(i) < first)) s[i] = -INF;
    }
  }
};
