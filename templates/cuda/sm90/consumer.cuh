// ---- Consumer -------------------------------------------------------------------------------------------------------
// One warpgroup's two matmuls, and its places in the rings that feed them.
struct Matmuls {
  Shared& shared;
  const int group;
  QCursor q;
  KVCursor k, v{FIRST_V};
  const Descriptor q_ring = Descriptor::of(shared.q[0] + group * 64 * ROW);
  const Descriptor k_ring = Descriptor::of(shared.k(0)), v_ring = Descriptor::of(shared.v(0), KV_CHUNK);

  DEVICE void await_q() { shared.q_slots[q.index].full.wait(q.phase); }
  DEVICE void await_k() { shared.k_slot(k.index).full.wait(k.phase); }
  DEVICE void await_v() { shared.v_slot(v.index).full.wait(v.phase); }
  DEVICE bool has_k_and_v() {
    return shared.k_slot(k.index).full.passed(k.phase) & shared.v_slot(v.index).full.passed(v.phase);
  }
  DEVICE void release_q() { __syncwarp(), shared.q_slots[q.index].release(), q.advance(); }
  DEVICE void release_k() { shared.k_slot(k.index).release(), k.advance(); }
  DEVICE void release_v() { shared.v_slot(v.index).release(), v.advance(); }

  // Lets a block that only other warpgroups need go by.
  DEVICE void skip_block() { await_k(), await_turn(group), pass_turn(group), release_k(), await_v(), release_v(); }

  DEVICE void read_q(u32 (&fragments)[4 * QK_STEPS], int slab) const {
    const u32 row = shared_address(shared.q[q.index]) + (slab + lane() % 16) * ROW;
    UNROLL for (int step = 0; step < QK_STEPS; ++step)
      load_matrices(fragments + 4 * step, row + step / 4 * Q_CHUNK + ((step % 4 * 2 + lane() / 16) ^ lane() % 8) * 16);
  }

  // Starts product = Q K^T.
  template <int N>
  DEVICE void issue_qk(Product (&product)[N], const u32* fragments) const {
    const Descriptor queries = q_ring.at(q.index, QK_CHUNKS * Q_CHUNK), keys = k_ring.at(k.index, K_STRIDE);
    // Without a bias either is right, but with the other ptxas copies the scores of a tile that is short of registers.
    if constexpr (RESCALE == Rescale::optimistic && !BIASED) discard(product);
    else pin(product);
    mma_fence();
    UNROLL for (int step = 0; step < QK_STEPS; ++step) {
      const u64 b = keys.at(step / 4, KV_CHUNK).at(step % 4, 32);
      if constexpr (Q_IN_REGISTERS) mma_qk(product, fragments + 4 * step, b, step || BIASED);
      else mma_qk(product, queries.at(step / 4, Q_CHUNK).at(step % 4, 32), b, step || BIASED);
    }
    mma_commit();
  }

  // Starts o += weights V.
  template <int N>
  DEVICE void issue_pv(float (&o)[N], const u32 (&weights)[BLOCK_N / 4]) {
    const Descriptor values = v_ring.at(v.index, V_STRIDE);
    pin(o), mma_fence();
    UNROLL for (int step = 0; step < BLOCK_N / 16; ++step) mma_pv(o, weights + 4 * step, values.at(step, 16 * ROW), 1);
    mma_commit();
  }
};

template <int N>
DEVICE void start_at_bias(Product (&product)[N]) {
  if (BIASED) UNROLL for (int i = 0; i < N; ++i) product[i] = __float_as_int(BIAS);
}

// One warpgroup's 64 rows of one tile.
DEVICE void attend(const Params& p, const TensorMap& out_map, Matmuls& matmuls, const Tile& tile, int slab) {
  const int group = matmuls.group;
  const Blocks all = {uniform(tile.blocks.first), uniform(tile.blocks.last)};
  Blocks mine = all;
  if (GROUPS > 1) {
    const Blocks visible = visible_blocks(p, tile, 64 * group, 64);
    mine = {uniform(max(all.first, visible.first)), uniform(min(all.last, visible.last))};
    if (mine.empty()) mine = {all.first, all.first};
  }
  Mask mask(p, tile, slab);
  mask.unmasked = {WINDOW ? uniform(mask.unmasked.first) : 0, uniform(mask.unmasked.last)};
  Softmax<!SUM_IN_MATMUL> softmax;
  float o[V_TILE / 2 + 4 * SUM_IN_MATMUL] = {};
  u32 q[4 * QK_STEPS], weights[BLOCK_N / 4];

  auto to_scores = [&](Product (&product)[BLOCK_N / 2], float (&s)[BLOCK_N / 2], int block) {
    pin(product), matmuls.release_k();
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) s[i] = BIASED ? __int_as_float(product[i]) : product[i];
    mask.apply(p, s, block);
  };
  auto finish_pv = [&] { mma_wait<0>(), pin(o), matmuls.release_v(); };

  if (mine.empty()) matmuls.release_q();
  if (GROUPS > 1) for (int block = all.last; block > mine.last; --block) matmuls.skip_block();
  if (!mine.empty()) {
    Product product[BLOCK_N / 2];
    float s[BLOCK_N / 2];
    start_at_bias(product);
    if (Q_IN_REGISTERS) matmuls.read_q(q, slab);
    matmuls.await_k(), await_turn(group), matmuls.issue_qk(product, q), pass_turn(group), mma_wait<0>();
    if (Q_IN_REGISTERS || mine.last - 1 == mine.first) matmuls.release_q();
    to_scores(product, s, mine.last - 1);
    softmax.template update<true>(s, mask.unit, weights, o, 0, [] {});
    bool arrived = false;  // the next K and V: asked ahead, so that the softmax hides the time that the answer takes

    // Each turn multiplies this block's keys and the previous block's values.
    _Pragma("unroll 1") for (int block = mine.last - 2; block >= mine.first; --block) {
      Product product[BLOCK_N / 2];
      start_at_bias(product);
      if (OVERLAP != Overlap::none) {  // the softmax starts while the values are still being multiplied
        matmuls.await_k(), await_turn(group), matmuls.issue_qk(product, q);
        matmuls.await_v(), matmuls.issue_pv(o, weights), pass_turn(group), mma_wait<1>();
      } else {
        if (!arrived) matmuls.await_k(), matmuls.await_v();
        await_turn(group), matmuls.issue_pv(o, weights), matmuls.issue_qk(product, q), pass_turn(group), finish_pv();
      }
      if (!Q_IN_REGISTERS && Q_STAGES == 1 && block == mine.first) matmuls.release_q();
      to_scores(product, s, block);
      if (OVERLAP == Overlap::none) arrived = matmuls.has_k_and_v();
      softmax.template update<false, OVERLAP == Overlap::softmax>(s, mask.unit, weights, o, block, [&] {
        if (OVERLAP != Overlap::none) mma_wait<0>(), pin(o);
      });
      if (OVERLAP != Overlap::none) matmuls.release_v();
    }
    if (!Q_IN_REGISTERS && Q_STAGES > 1 && mine.last - 1 > mine.first) matmuls.release_q();
    matmuls.await_v(), matmuls.issue_pv(o, weights);
    if (!SUM_IN_MATMUL) softmax.finish();
    finish_pv();
  }
  if (GROUPS > 1 && WINDOW) for (int block = mine.first; block > all.first; --block) matmuls.skip_block();

  RowState state[2];
  UNROLL for (int r = 0; r < 2; ++r) state[r] = {softmax.top[r], softmax.total(o, r), mask.unit[r]};
  if (TMA_STORE && !(SPLIT_KEYS && tile.partial >= 0)) send_slab(p, out_map, matmuls.shared, tile, slab, o, state);
  else store_slab(p, tile, slab, o, state);
}

DEVICE void consume(const Params& p, const TensorMap& out_map, Shared& shared, int warp) {
  Matmuls matmuls{shared, warp / 4};
  if (matmuls.group == GROUPS - 1) pass_turn(matmuls.group);
  for (u32 wave = 0;; ++wave) {
    matmuls.await_q();
    const Tile& tile = shared.tiles[wave % TILES];
    if (uniform(tile.batch) == NO_MORE_TILES) break;
    attend(p, out_map, matmuls, tile, 16 * warp);
  }
  if (TMA_STORE) await_stores_read();
}
