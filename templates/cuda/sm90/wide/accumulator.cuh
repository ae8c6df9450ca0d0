// ---- The two warpgroups that hold the output ------------------------------------------------------------------------
// O += P(j) V(j),  one for the even panels of V and one for the odd ones.
class Accumulator {
  static constexpr int PANELS = V_PANELS / 2;
  using Panels = Ring<LATENT ? K_STAGES : V_STAGES, PANEL>;
  using Output = float[PANELS][64];

  const Params& p;
  Shared& shared;
  const int group, slab;
  Panels values = shared.values();
  Cursor<WEIGHT_STAGES> received;
  const Descriptor weight_ring = descriptor_of(shared.weights[0]), v_ring = descriptor_of(values.buffers, CHUNK);

 public:
  DEVICE Accumulator(const Params& p, Shared& shared, int warp)
      : p(p), shared(shared), group(warp / 4), slab(warp % 4 * 16) {
    if (group) values.advance();
  }

  DEVICE void run() {
    shared.for_each_tile([&](const Tile& tile) {
      const Blocks all = uniform(tile.blocks);
      shared.release_q();
      if (LATENT && !all.empty()) skip(values, Q_PANELS);
      for_each_chunk(all, [&](Blocks chunk) {
        Output o = {};
        _Pragma("unroll 1") for (int block = chunk.first; block < chunk.last; ++block) add_block(o);
        store(tile, o, chunk.last == all.last, chunk.first == all.first);
      });
    });
  }

 private:
  // The last HELD_PANELS of V wait for their turn. Each panel is released as early as that allows.
  DEVICE void add_block(Output& o) {
    await_weights();
    publish_shared();  // the weights, to the tensor cores. The weigher has no time to spare for this
    rescale(o);
    auto used = values;
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      const bool may_be_held = panel > 0 && panel >= PANELS - (HELD_PANELS + 1) / 2 && HELD_PANELS < 2 * PANELS;
      if (may_be_held) release_when<0>(used);
      if (2 * panel + group >= V_PANELS - HELD_PANELS) shared.turns[received.index].wait(received.phase);
      if (!LATENT) values.await();  // a latent block has arrived before its weights
      issue_pv(o[panel]);
      skip(values, 2);
      if (!may_be_held && panel > 0) release_when<1>(used);
    }
    release_when<0>(used);
    UNROLL for (int panel = 0; panel < PANELS; ++panel) pin(o[panel]);
    release_weights();
  }

  DEVICE void rescale(Output& o) const {
    const float* rows = shared.shrink[received.index] + slab;
    const float shrink[2] = {rows[slab_row(0)], rows[slab_row(1)]};
    if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) {
      UNROLL for (int panel = 0; panel < PANELS; ++panel)
        UNROLL for (int i = 0; i < 64; ++i) o[panel][i] *= shrink[row_of(i)];
    }
    UNROLL for (int panel = 0; panel < PANELS; ++panel) pin(o[panel]);
  }

  DEVICE void issue_pv(float (&o)[64]) const {
    const Descriptor weights = weight_ring.at(received.index, CHUNK), panel = v_ring.at(values.cursor.index, PANEL);
    mma_fence();
    UNROLL for (int step = 0; step < 4; ++step) mma_pv(o, weights.at(step, 32), panel.at(step, 16 * ROW), 1);
    mma_commit();
  }

  static DEVICE void skip(Panels& ring, int panels) { UNROLL for (int i = 0; i < panels; ++i) ring.advance(); }

  template <int PENDING>
  static DEVICE void release_when(Panels& used) {
    mma_wait<PENDING>();
    release_in_both(used.slot());
    skip(used, 2);
  }

  DEVICE void await_weights() const { shared.weight_slots[received.index].full.wait(received.phase); }
  DEVICE void release_weights() {
    __syncwarp();
    shared.weight_slots[received.index].release();
    received.advance();
  }

  // A batch-invariant tile's chunks so far wait in the thread block's own partial result, as a `ParkedSlab` does.
  DEVICE void store(const Tile& tile, Output& o, bool is_first_chunk, bool is_last_chunk) {
    await_weights();
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = 64 * rank_in_pair() + slab + slab_row(r);
      RowState state = reinterpret_cast<const RowState*>(shared.weights[received.index])[row % 64];
      if (r == 1) release_weights();  // the weigher needs the buffer for the next tile's second block
      if (!is_first_chunk) fold_parked_row(tile, row, state, o, r);
      if (!is_last_chunk) park_row(tile, row, state, o, r);
      else if (uniform(tile.is_share())) store_partial_row(tile, tile.partial, row, state, o, r);
      else store_output_row(tile, row, state, o, r);
    }
  }

  DEVICE void store_partial_row(const Tile& tile, int partial, int row, const RowState& state, const Output& o,
                                int r) const {
    if (!tile.has_output(p, row)) return;
    float* to = partial_row(p, partial, row);
    if (group == 0 && lane_column() == 0) *reinterpret_cast<RowState*>(to + V_TILE) = state;
    to += 128 * group + lane_column();
    UNROLL for (int panel = 0; panel < PANELS; ++panel)
      UNROLL for (int i = 2 * r; i < 64; i += 4)
        *reinterpret_cast<float2*>(to + 256 * panel + column_of(i)) = make_float2(o[panel][i], o[panel][i + 1]);
  }

  DEVICE void park_row(const Tile& tile, int row, const RowState& state, const Output& o, int r) const {
    __syncwarp();  // all lanes have read the row that this replaces
    store_partial_row(tile, blockIdx.x, row, state, o, r);
    shared.parked[group][row % 64] = {state.top, state.sum};
  }

  DEVICE void fold_parked_row(const Tile& tile, int row, RowState& state, Output& o, int r) const {
    if (!tile.has_output(p, row)) return;
    const float2 top_and_sum = shared.parked[group][row % 64];
    const Fold fold({top_and_sum.x, top_and_sum.y}, state);
    state = fold.state;
    const float* from = partial_row(p, blockIdx.x, row) + 128 * group + lane_column();
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      UNROLL for (int i = 2 * r; i < 64; i += 4) {
        const float2 so_far = *reinterpret_cast<const float2*>(from + 256 * panel + column_of(i));
        o[panel][i] = fold.of(so_far.x, o[panel][i]);
        o[panel][i + 1] = fold.of(so_far.y, o[panel][i + 1]);
      }
    }
  }

  // Neighbouring lanes swap a pair, so that each store fills whole sectors.
  DEVICE void store_output_row(const Tile& tile, int row, const RowState& state, const Output& o, int r) const {
    const bool has_output = tile.has_output(p, row), padding = tile.is_padding(p, row), is_odd = lane() % 2;
    if (!__any_sync(ALL_LANES, has_output)) return;
    const float inverse_sum = state.inverse_sum();
    unsigned short* to = output_row(p, tile, row) + 128 * group + lane_column() + (is_odd ? 6 : 0);
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      UNROLL for (int i = 2 * r; i < 64; i += 8) {
        const u32 left = output_pair(o[panel][i], o[panel][i + 1], inverse_sum, padding);
        const u32 right = output_pair(o[panel][i + 4], o[panel][i + 5], inverse_sum, padding);
        const u32 theirs = __shfl_xor_sync(ALL_LANES, is_odd ? left : right, 1);
        const uint2 four = is_odd ? uint2{theirs, right} : uint2{left, theirs};
        if (has_output) *reinterpret_cast<uint2*>(to + 256 * panel + column_of(i)) = four;
      }
    }
    if (group == 0 && lane_column() == 0) store_lse(p, tile, row, state);
  }
};
