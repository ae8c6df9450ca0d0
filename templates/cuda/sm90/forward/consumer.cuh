// ---- Consumer -------------------------------------------------------------------------------------------------------
// One warpgroup's 64 rows of one tile. For each block j of keys:
//     S(j) = Q K(j)^T,    P(j) = exp(S(j) - top),    O += P(j) V(j).
// The second matmul of a block is issued together with the first matmul of the next.
class Attention {
  using Products = Product[BLOCK_N / 2];
  using Scores = float[BLOCK_N / 2];

  Matmuls& matmuls;
  Scorer scorer;
  Softmax<!SUM_IN_MATMUL> softmax;
  u32 q[4 * QK_STEPS];       // with Q_IN_REGISTERS
  u32 weights[BLOCK_N / 4];  // P of the previous block
  bool has_arrived = false;  // the next K and V: asked ahead, so that the softmax hides the time that the answer takes
  bool keeps_q = false;      // for a further chunk of the tile

 public:
  float o[V_TILE / 2 + 4 * SUM_IN_MATMUL] = {};

  DEVICE Attention(const Params& p, Matmuls& matmuls, const Tile& tile, int slab)
      : matmuls(matmuls), scorer(p, tile, slab) {
    Blocks& unmasked = scorer.edges.unmasked;
    unmasked = {WINDOW ? uniform(unmasked.first) : 0, uniform(unmasked.last)};
  }

  // Needs at least one block.
  DEVICE void run(BlockIterator blocks) {
    const bool has_one_block = blocks.is_final();
    request_bias(blocks.position);
    first_step(blocks);
    _Pragma("unroll 1") for (blocks.advance(); !blocks.done(); blocks.advance()) {
      if constexpr (OVERLAP == Overlap::none) serial_step(blocks);
      else overlapped_step(blocks);
    }
    if (!Q_IN_REGISTERS && Q_STAGES > 1 && !has_one_block) release_q();
    last_step();
    scorer.finish_output(o);
{% if kv_dtype %}
    const Params& p = scorer.p;
    const float v_scale = p.v_scale ? p.v_scale[scorer.tile.kv_head * p.v_scale_stride] : 1.f;
    UNROLL for (int i = 0; i < V_TILE / 2; ++i) o[i] *= v_scale;
{% endif %}
  }
{% if batch_invariant %}

  // `run`, a chunk at a time. It leaves the rows' states in `state`.
  DEVICE void run_in_chunks(Blocks blocks, RowState (&state)[2]) {
    const ParkedSlab parked(scorer.p, scorer.tile, scorer.slab);
    _Pragma("unroll 1") for (int chunk = u32(blocks.last - 1) / CHUNK_BLOCKS;; --chunk) {
      const Blocks own = within_chunk(blocks, chunk);
      keeps_q = own.first > blocks.first;
      run(BlockIterator(own));
      UNROLL for (int r = 0; r < 2; ++r) state[r] = row_state(r);
      if (own.last < blocks.last) parked.fold_into(o, state);
      if (!keeps_q) return;
      parked.store(o, state);
      softmax = {};
      has_arrived = false;
      UNROLL for (float& element : o) element = 0;
    }
  }
{% endif %}

  DEVICE RowState row_state(int r) const {
    return RowState::of(scorer.p, scorer.rows.head[r], softmax.top[r], softmax.total(o, r), scorer.scale.unit[r]);
  }

 private:
  DEVICE void first_step(const BlockIterator& blocks) {
    Products product;
    Scores s;
    prepare(product);
    if (Q_IN_REGISTERS) matmuls.read_q(q, scorer.slab);
    matmuls.await_k();
    matmuls.await_turn();
    matmuls.issue_qk(product, q);  // S(j) = Q K(j)^T
    matmuls.pass_turn();
    const KeyBlock block = fetch_block(blocks);
    mma_wait<0>();
    if (Q_IN_REGISTERS || blocks.is_final()) release_q();
    take_scores(s, product, block, blocks);
    if (const auto mask = scorer.late_mask(block); mask.is_pending) mask.apply(s, 0, BLOCK_N / 2);
    softmax.start(s, scorer.scale.unit, weights);  // P(j) = exp(S(j) - top)
    scorer.finish_weights(weights, block);
  }

  // Both matmuls, and then the softmax, while the tensor cores serve the other warpgroups.
  DEVICE void serial_step(const BlockIterator& blocks) {
    Products product;
    Scores s;
    prepare(product);
    if (!has_arrived) {
      matmuls.await_k();
      matmuls.await_v();
    }
    matmuls.await_turn();
    matmuls.issue_pv(o, weights);  // O += P(j - 1) V(j - 1)
    matmuls.issue_qk(product, q);  // S(j) = Q K(j)^T
    matmuls.pass_turn();
    const KeyBlock block = fetch_block(blocks);
    await_output();
    matmuls.release_v();
    release_single_q(blocks);
    take_scores(s, product, block, blocks);
    has_arrived = matmuls.has_k_and_v();
    const auto mask = scorer.late_mask(block);
    softmax.update(s, scorer.scale.unit, weights, o, blocks.position, [] {}, mask);  // P(j) = exp(S(j) - top)
    scorer.finish_weights(weights, block);
  }

  // The softmax starts while the previous block's values are still being multiplied.
  DEVICE void overlapped_step(const BlockIterator& blocks) {
    Products product;
    Scores s;
    prepare(product);
    matmuls.await_k();
    matmuls.await_turn();
    matmuls.issue_qk(product, q);  // S(j) = Q K(j)^T
    matmuls.await_v();
    matmuls.issue_pv(o, weights);  // O += P(j - 1) V(j - 1)
    matmuls.pass_turn();
    const KeyBlock block = fetch_block(blocks);
    mma_wait<1>();
    release_single_q(blocks);
    take_scores(s, product, block, blocks);
    const auto mask = scorer.late_mask(block);
    softmax.update<OVERLAP == Overlap::softmax>(s, scorer.scale.unit, weights, o, blocks.position,
                                                [&] { await_output(); }, mask);  // P(j) = exp(S(j) - top)
    matmuls.release_v();
    scorer.finish_weights(weights, block);
  }

  DEVICE void last_step() {
    matmuls.await_v();
    matmuls.issue_pv(o, weights);  // O += P(j) V(j)
    if (!SUM_IN_MATMUL) softmax.finish();
    await_output();
    matmuls.release_v();
  }

  static DEVICE void prepare(Products& product) {
    if (USES_MAGIC) UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) product[i] = __float_as_int(MAGIC);
  }

  // While the first matmul runs.
  DEVICE KeyBlock fetch_block(const BlockIterator& blocks) {
    const KeyBlock block = matmuls.block_at(blocks.position, scorer.slab);
    scorer.fetch(block);
    return block;
  }

  // After it has finished.
  DEVICE void take_scores(Scores& s, Products& product, const KeyBlock& block, const BlockIterator& blocks) {
    pin(product);
    matmuls.release_k();
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) s[i] = USES_MAGIC ? __int_as_float(product[i]) : product[i];
    matmuls.receiver.await_bias(matmuls.shared, block);
    scorer.apply(s, block);
    matmuls.receiver.release_bias(matmuls.shared, block);
    if (!blocks.is_final()) request_bias(blocks.position - 1);
  }

  DEVICE void request_bias(int position) {
    matmuls.receiver.request_bias(scorer.p, matmuls.shared, scorer.tile, scorer.slab, position);
  }

  DEVICE void await_output() {
    mma_wait<0>();
    pin(o);
  }

  // With one buffer for Q, the next tile's load waits for this, so it is worth a test in every step.
  DEVICE void release_single_q(const BlockIterator& blocks) {
    if (!Q_IN_REGISTERS && Q_STAGES == 1 && blocks.is_final()) release_q();
  }

  DEVICE void release_q() {
    if (!keeps_q) matmuls.release_q();
  }
};

// Those of the tile's blocks, `all`, in which this warpgroup's rows see some key.
DEVICE Blocks own_blocks(const Params& p, const Tile& tile, Blocks all, int group) {
  if (GROUPS == 1) return all;
  const Blocks visible = visible_blocks(p, tile, 64 * group, 64);
  const Blocks own = uniform(Blocks{max(all.first, visible.first), min(all.last, visible.last)});
  return own.empty() ? Blocks{all.first, all.first} : own;
}

// With a mask, a warpgroup learns only as they arrive which blocks it can let go by. Gives those that are left.
DEVICE Blocks skip_hidden_blocks(const Params& p, const Tile& tile, Blocks all, Matmuls& matmuls) {
  if (GROUPS == 1) return all;
  const int end = visible_blocks(p, tile, 64 * matmuls.group, 64).last;
  for (; !all.empty(); --all.last) {
    matmuls.await_k();
    const KeyBlock block = matmuls.block_at(all.last - 1, 64 * matmuls.group);
    if (uniform(!block.is_hidden && block.index < end)) break;
    matmuls.skip_block(all.last - 1);
  }
  return all;
}

DEVICE void attend(const Params& p, const TensorMap& out_map, Matmuls& matmuls, const Tile& tile, int slab) {
  const Blocks all = uniform(tile.blocks);
  const Blocks own = MASKED ? skip_hidden_blocks(p, tile, all, matmuls) : own_blocks(p, tile, all, matmuls.group);
  Attention attention(p, matmuls, tile, slab);

  if (own.empty()) matmuls.release_q();
  if (GROUPS > 1 && !MASKED) for (int end = all.last; end > own.last; --end) matmuls.skip_block(end - 1);
{% if batch_invariant %}
  RowState state[2] = {attention.row_state(0), attention.row_state(1)};
  if (!own.empty()) attention.run_in_chunks(own, state);
{% else %}
  if (!own.empty()) attention.run(BlockIterator(own));
  RowState state[2] = {attention.row_state(0), attention.row_state(1)};
{% endif %}
  if (GROUPS > 1 && WINDOW) for (int end = own.first; end > all.first; --end) matmuls.skip_block(end - 1);

{% if paged %}
  if (tile.has_bad_page) state[0].sum = state[1].sum = NOT_A_NUMBER;
{% endif %}
{% if shared_prefix %}
  if (!tile.is_share()) return keep_slab(p, tile, slab, attention.o, state);
{% endif %}
  if (TMA_STORE && !tile.is_share()) send_slab(p, out_map, matmuls.shared, tile, slab, attention.o, state);
  else store_slab(p, tile, slab, attention.o, state);
}

DEVICE void consume(const Params& p, const TensorMap& out_map, Shared& shared, int warp) {
{% if ragged == "packed" %}
  fill_spare_output(p, warp, 4 * GROUPS);  // while the first tile is on its way
{% endif %}
  Matmuls matmuls{p, shared, warp / 4};
  if (matmuls.group == GROUPS - 1) matmuls.pass_turn();
  for (u32 wave = 0;; ++wave) {
    matmuls.await_q();
    const Tile& tile = shared.tiles[wave % TILES];
    if (uniform(tile.batch) == NO_MORE_TILES) break;
    attend(p, out_map, matmuls, tile, 16 * warp);
  }
  if (TMA_STORE) await_stores_read();
}
