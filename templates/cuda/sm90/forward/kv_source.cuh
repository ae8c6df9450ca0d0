// ---- The source of K and V ------------------------------------------------------------------------------------------
// Where a tile's blocks come from: here, consecutive rows of two tensors. Each load arrives once on `full`.
struct KeyValueSource {
  MatrixMaps<BLOCK_N, QK_LOADED, QK_ELEMENT> keys;
  MatrixMaps<BLOCK_N, V_LOADED, V_ELEMENT> values;

  DEVICE void prefetch() const {
    keys.prefetch();
    values.prefetch();
  }

  DEVICE void load_keys(const Params& p, const Tile& tile, int block, char* to, Barrier& full) const {
    keys.load(to, place(tile, block), full, is_read_once(p));
  }

  DEVICE void load_values(const Params& p, const Tile& tile, int block, char* to, Barrier& full) const {
    const int chunks_left = ceil_div((V_DIM - tile.first_column) * V_ELEMENT, ROW);  // see `clipped`
    const int bytes = V_SPLITS * V_TILE == V_DIM ? V_LOADED : min(V_LOADED, chunks_left * ROW);
    values.load(to, place(tile, block), full, is_read_once(p), tile.first_column, bytes);
  }

 private:
  static DEVICE bool is_read_once(const Params& p) {
    return L2_HINTS && p.row_tiles * p.packs_per_kv_head * V_SPLITS == 1;
  }

  static DEVICE Place place(const Tile& tile, int block) {
    const int key = block * BLOCK_N;
    const int2 rows = RAGGED ? clipped(tile.sequence.kv_start + key, tile.sequence.keys - key, BLOCK_N) : int2{key, 0};
    return {rows.x, rows.y, tile.kv_head, PACKED ? 0 : tile.batch};
  }
};
