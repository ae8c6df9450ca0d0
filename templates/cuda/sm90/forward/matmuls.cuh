// ---- Matmuls --------------------------------------------------------------------------------------------------------
// One warpgroup's two matmuls, and its places in the rings that feed them.
struct Matmuls {
  const Params& p;
  Shared& shared;
  const int group;
  BlockReceiver receiver;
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
  // The block whose K has just arrived.
  DEVICE KeyBlock block_at(int position, int slab) const { return receiver.receive(p, shared, k.index, position, slab); }

  DEVICE void release_q() {
    __syncwarp();
    shared.q_slots[q.index].release();
    q.advance();
  }
  DEVICE void release_k() {
    shared.k_slot(k.index).release();
    k.advance();
  }
  DEVICE void release_v() {
    shared.v_slot(v.index).release();
    v.advance();
  }

  // With PING_PONG the warpgroups issue their matmuls in rotation, so that one's softmax meets another's matmuls.
  DEVICE void await_turn() const {
    if (PING_PONG) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }
  DEVICE void pass_turn() const {
    if (PING_PONG) asm volatile("bar.arrive %0, 256;" ::"r"(group == GROUPS - 1 ? 1 : 2 + group) : "memory");
  }

  // Lets a block that only other warpgroups need go by.
  DEVICE void skip_block(int position) {
    await_k();
    const KeyBlock block = block_at(position, 64 * group);
    await_turn();
    pass_turn();
    release_k();
    receiver.await_bias(shared, block);
    receiver.release_bias(shared, block);
    await_v();
    release_v();
  }

  DEVICE void read_q(u32 (&fragments)[4 * QK_STEPS], int slab) const {
    const u32 row = shared_address(shared.q[q.index]) + (slab + lane() % 16) * ROW;
    UNROLL for (int step = 0; step < QK_STEPS; ++step)
      load_matrices(fragments + 4 * step, row + step / 4 * Q_CHUNK + ((step % 4 * 2 + lane() / 16) ^ lane() % 8) * 16);
  }

  // Starts product = Q K^T.
  template <int N>
  DEVICE void issue_qk(Product (&product)[N], const u32* fragments) const {
    const Descriptor queries = q_ring.at(q.index, QK_CHUNKS * Q_CHUNK);
    const Descriptor keys = k_ring.at(k.index, K_STRIDE);
    // Without MAGIC either is right, but with the other ptxas copies the scores of a tile that is short of registers.
    if constexpr (RESCALE == Rescale::optimistic && !USES_MAGIC) discard(product);
    else pin(product);
    mma_fence();
    UNROLL for (int step = 0; step < QK_STEPS; ++step) {
      const u64 b = keys.at(step / 4, KV_CHUNK).at(step % 4, 32);
      if constexpr (Q_IN_REGISTERS) mma_qk(product, fragments + 4 * step, b, step || USES_MAGIC);
      else mma_qk(product, queries.at(step / 4, Q_CHUNK).at(step % 4, 32), b, step || USES_MAGIC);
    }
    mma_commit();
  }

  // Starts o += weights V.
  template <int N>
  DEVICE void issue_pv(float (&o)[N], const u32 (&weights)[BLOCK_N / 4]) {
    const Descriptor values = v_ring.at(v.index, V_STRIDE);
    pin(o);
    mma_fence();
    UNROLL for (int step = 0; step < BLOCK_N / 16; ++step) mma_pv(o, weights + 4 * step, values.at(step, 16 * ROW), 1);
    mma_commit();
  }
};
