// ---- A shared prefix ------------------------------------------------------------------------------------------------
// The first p.prefix_keys keys, which are the whole blocks of p.shared_prefix, are read once for all the requests that
// see all of them. For that the whole batch counts as one sequence, whose queries stand at the last of those keys. Its
// tiles are cut into p.prefix_shares shares, and a share has its number, from 1, in the sequence's `kv_start`.
// The requests' own tiles start after the prefix. Every tile leaves its result in fp32, and `join` folds them.
DEVICE bool takes_prefix(const Params& p, const Sequence& request) {
  const bool sees_first_key = first_key(p, request.keys - 1) == 0;
  return p.prefix_shares && request.queries && request.keys - request.queries >= p.shared_prefix && sees_first_key;
}

// The first request that passes a test, or p.batch. A whole warp calls it.
template <class Test>
DEVICE int first_request(const Params& p, Test test) {
  _Pragma("unroll 1") for (int first = 0; first < p.batch; first += 32) {
    const u32 passed = __ballot_sync(ALL_LANES, test(Sequence::of(p, min(first + lane(), p.batch - 1))));
    if (passed) return first + __ffs(passed) - 1;
  }
  return p.batch;
}

// Each token, head and part of V has a row as in `partial_row` for its own keys, and then one for each share.
DEVICE float* kept_row(const Params& p, int token, int head, int v_split, int slot) {
  const i64 owner = (i64(token) * p.heads + head) * V_SPLITS + v_split;
  return p.workspace + p.kept_rows + (owner * (1 + p.prefix_shares) + slot) * (V_TILE + sizeof(RowState) / sizeof(float));
}

DEVICE float* kept_row(const Params& p, const Tile& tile, int row) {
  const int token = tile.sequence.q_start + tile.query(p, row);
  return kept_row(p, token, tile.head(p, row), tile.first_column / V_TILE, tile.sequence.kv_start);
}

template <int N>
DEVICE void keep_slab(const Params& p, const Tile& tile, int slab, const float (&o)[N], const RowState (&state)[2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = slab + slab_row(r);
    if (!tile.has_output(p, row)) continue;
    float* to = kept_row(p, tile, row);
    UNROLL for (int i = 2 * r; i < V_TILE / 2; i += 4)
      *reinterpret_cast<float2*>(to + column_of(i) + lane_column()) = make_float2(o[i], o[i + 1]);
    if (lane_column() == 0) *reinterpret_cast<RowState*>(to + V_TILE) = state[r];
  }
}
