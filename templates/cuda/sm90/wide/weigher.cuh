// ---- The warpgroup that weighs the keys -----------------------------------------------------------------------------
// Calls `work` on each run of blocks that has a softmax of its own, and at least once.
template <class Work>
DEVICE void for_each_chunk(Blocks blocks, Work work) {
{% if batch_invariant %}
  _Pragma("unroll 1") do {
    const int first = max(blocks.first, (blocks.last - 1) / CHUNK_BLOCKS * CHUNK_BLOCKS);
    work(Blocks{first, blocks.last});
    blocks.last = first;
  } while (!blocks.empty());
{% else %}
  work(blocks);
{% endif %}
}

// For each block j of keys:  S(j) = Q K(j)^T,  P(j) = exp(S(j) - top).  With no output, it has room for some of Q.
class Weigher {
  const Params& p;
  Shared& shared;
  const int slab;
  Ring<K_STAGES, PANEL> keys = shared.keys();
  Ring<TAIL_STAGES, CHUNK> tails = shared.tails();
  Cursor<WEIGHT_STAGES> sent;
  const Descriptor q_shared = descriptor_of(shared.q[0]), panels = descriptor_of(shared.panels);

 public:
  DEVICE Weigher(const Params& p, Shared& shared, int warp) : p(p), shared(shared), slab(16 * warp) {}

  DEVICE void run() {
    shared.for_each_tile([&](const Tile& tile) { weigh(tile); });
  }

 private:
  DEVICE void weigh(const Tile& tile) {
    const Blocks all = uniform(tile.blocks);
    Scorer scorer(p, tile, 64 * rank_in_pair() + slab);
    Blocks& unmasked = scorer.edges.unmasked;
    unmasked = {WINDOW ? uniform(unmasked.first) : 0, uniform(unmasked.last)};

    u32 q[Q_PANELS * 32];
    if (!all.empty()) read_q(q);
    for_each_chunk(all, [&](Blocks chunk) {
      Softmax<> softmax;
      _Pragma("unroll 1") for (BlockIterator blocks(chunk); !blocks.done(); blocks.advance()) {
        float s[32];
        multiply(s, q, blocks.position != chunk.last - 1);
        scorer.apply(s, KeyBlock{blocks.position});
        u32 weights[16];
        float shrink[4] = {1, 1, 1, 1};  // stands in for the rows of O
        softmax.update(s, scorer.scale.unit, weights, shrink, blocks.position, [] {});
        send_weights(weights, shrink);
      }
      if (!chunk.empty()) pass_turn();
      if (chunk.first == all.first) shared.release_q();
      send_states(tile, scorer, softmax);
    });
  }

  DEVICE void send_states(const Tile& tile, const Scorer& scorer, Softmax<>& softmax) {
    softmax.finish();
{% if paged %}
    if (tile.has_bad_page) softmax.sum[0] = softmax.sum[1] = NOT_A_NUMBER;
{% endif %}
    claim_weights();
    RowState* states = reinterpret_cast<RowState*>(shared.weights[sent.index]) + slab;
    UNROLL for (int r = 0; r < 2; ++r)
      states[slab_row(r)] = RowState::of(p, scorer.rows.head[r], softmax.top[r], softmax.sum[r], scorer.scale.unit[r]);
    send();
    pass_turn();
  }

  // Of a piece of 16 bytes in a chunk, as ldmatrix and stmatrix want it for 16 columns of this slab.
  DEVICE u32 fragment_offset(int step) const {
    return (slab + lane() % 16) * ROW + ((2 * step + lane() / 16) ^ lane() % 8) * 16;
  }

  DEVICE void read_q(u32* q) {
    UNROLL for (int panel = 0; panel < Q_PANELS; ++panel) {
      keys.await();
      UNROLL for (int step = 0; step < 8; ++step)
        load_matrices(q + 32 * panel + 4 * step, shared_address(keys.buffer()) + step / 4 * CHUNK + fragment_offset(step % 4));
      publish_shared();  // or the next load may overtake these reads
      __syncwarp();
      release_in_both(keys.slot());
      keys.advance();
    }
  }

  // s = Q K^T, each panel as it arrives. It also claims the buffer for the block's weights.
  DEVICE void multiply(float (&s)[32], const u32* q, bool owes_turn) {
    auto used = keys;
    discard(s);
    UNROLL for (int panel = 0; panel < K_PANELS; ++panel) {
      keys.await();
      issue_qk(s, q, panels.at(keys.cursor.index, PANEL), 8 * panel, 8);
      keys.advance();
      if (!LATENT && panel > 0) {
        mma_wait<1>();
        release_in_both(used.slot());
        used.advance();
      }
    }
    if constexpr (LATENT) {
      tails.await();
      issue_qk(s, q, panels.at(K_STAGES, PANEL).at(tails.cursor.index, CHUNK), 8 * K_PANELS, 4);
    }
    if (owes_turn) pass_turn();
    claim_weights();
    mma_wait<0>();
    pin(s);
    if (!LATENT) release_in_both(used.slot());
    if constexpr (LATENT) {
      release_in_both(tails.slot());
      tails.advance();
    }
  }

  // Each step takes 16 columns.
  DEVICE void issue_qk(float (&s)[32], const u32* q, Descriptor columns, int first_step, int steps) const {
    mma_fence();
    UNROLL for (int i = 0; i < steps; ++i) {
      const int step = first_step + i;
      const u64 b = columns.at(i / 4, CHUNK).at(i % 4, 32);
      if (step < 8 * Q_PANELS) mma_qk(s, q + 4 * step, b, step > 0);
      else mma_qk(s, q_shared.at(step / 4 - 2 * Q_PANELS, CHUNK).at(step % 4, 32), b, step > 0);
    }
    mma_commit();
  }

  DEVICE void claim_weights() const { shared.weight_slots[sent.index].claim(sent.phase); }

  DEVICE void send_weights(const u32 (&weights)[16], const float (&shrink)[4]) {
    const u32 to = shared_address(shared.weights[sent.index]);
    UNROLL for (int step = 0; step < 4; ++step) {
      const u32* four = weights + 4 * step;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], { %1, %2, %3, %4 };"
                   ::"r"(to + fragment_offset(step)), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]) : "memory");
    }
    UNROLL for (int r = 0; r < 2; ++r) shared.shrink[sent.index][slab + slab_row(r)] = shrink[2 * r];
    send();
  }

  DEVICE void send() {
    __syncwarp();
    if (lane() == 0) shared.weight_slots[sent.index].full.arrive();
    sent.advance();
  }

  // Lets the held part of the latest P V begin. It then runs under the next softmax, not beside the next Q K^T.
  DEVICE void pass_turn() const {
    if (HELD_PANELS && lane() == 0) shared.turns[sent.index ^ 1].arrive();
  }
};
