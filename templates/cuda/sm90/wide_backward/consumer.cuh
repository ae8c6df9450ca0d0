// ---- Consumer -------------------------------------------------------------------------------------------------------
// Each warpgroup computes 64 rows of a job: keys, or for dQ queries.
struct Consumer {
  const Params& p;
  Shared& shared;
  const int warp;
  const int group = warp / 4;
  const Descriptor first_stage = Descriptor::of(shared.stages, 0);
  Cursor<STAGES> ring;

  DEVICE void run() {
    for (Cursor<POSTS> at;; at.advance()) {
      Post& post = shared.posts[at.index];
      post.slot.full.wait(at.phase);
      const Task task = Task(uniform(int(post.job.task)));
      if (task == Task::stop) return;
      if (task == Task::scores) fill_cells(post, at.phase);
      else compute_product(post, at.phase);
      __syncwarp();
      if (lane() == 0) post.done.arrive();
    }
  }

 private:
  enum class Matmul { scores, dk_or_dv, dq };

  // S and dP take turns in the same registers, and the factors of dS wait in 16 bits.
  DEVICE void fill_cells(Post& post, u32 phase) {
    Fragments factors[2];
    float s[2 * SCORES] = {};
    multiply<Matmul::scores>(s, K_CHUNKS);
    post.loaded.wait(phase);
    UNROLL for (int i = 0; i < 2; ++i) {
      const Weights weights = weights_of(post, i);
      Fragments rounded = {};
      if (is_active(weights)) {
        Scores& own = reinterpret_cast<Scores*>(s)[i];
        weights.score(own, weights.lse());
        weights.weigh(own, rounded);
        Weights::pack_factors(own, rounded, factors[i]);
      }
      if (weights.flags.active) store(post.job.cells[i].weights[group], rounded);
    }

    float dp[2 * SCORES] = {};
    multiply<Matmul::scores>(dp, V_CHUNKS);
    UNROLL for (int i = 0; i < 2; ++i) {
      const Weights weights = weights_of(post, i);
      Fragments ds = {};
      if (is_active(weights)) weights.differentiate(factors[i], reinterpret_cast<Scores*>(dp)[i], weights.delta(), ds);
      if (weights.flags.active) store(post.job.cells[i].ds[group], ds);
    }
  }

  DEVICE Weights weights_of(const Post& post, int i) const {
    const Step& step = post.job.steps[i];
    return {p, post.job.tile, step, post.statistics[i], nullptr, Weights::flags_of(step, post.statistics[i]), warp};
  }
  DEVICE bool is_active(const Weights& weights) const { return weights.flags.active >> group & 1; }

  // This warp's 16 keys of two squares. They pass through shared memory, so that each store fills whole lines.
  DEVICE void store(char (&squares)[2][SQUARE], const Fragments& values) const {
    uint4* const staging = shared.staging[warp];
    const u32 row = shared_address(staging) + lane() % 16 * ROW;
    UNROLL for (int slab = 0; slab < 2; ++slab) {
      UNROLL for (int run = 0; run < 4; ++run)
        store_four_matrices(row + ((2 * run + lane() / 16) ^ lane() % 8) * 16, values + 16 * slab + 4 * run);
      __syncwarp();
      uint4* const to = reinterpret_cast<uint4*>(squares[slab] + warp % 4 * 16 * ROW);
      uint4 pieces[4];
      UNROLL for (int j = 0; j < 4; ++j) pieces[j] = staging[32 * j + lane()];
      UNROLL for (int j = 0; j < 4; ++j) __stcg(to + 32 * j + lane(), pieces[j]);
      __syncwarp();
    }
  }

  DEVICE void compute_product(Post& post, u32 phase) {
    const Job& job = post.job;
    const int slabs = uniform(job.visited.slabs());
    float product[PIECE / 2] = {};
    if (uniform(job.link.gradient == Gradient::dq)) multiply<Matmul::dq>(product, slabs);
    else multiply<Matmul::dk_or_dv>(product, slabs);
    post.turn.wait(phase);
    deliver(job, product);
  }

  // Adds the share to its sum, or if it is the last, writes the gradient.
  DEVICE void deliver(const Job& job, float (&share)[PIECE / 2]) const {
    const Action action = Action(uniform(int(job.link.action)));
    Sum sum = job.sum(p, group);
    if (DIM % PIECE == 0 && V_DIM % PIECE == 0) sum.columns = PIECE;

    if (action == Action::first) {
      store_share(sum.values, sum.columns, share);
    } else if (action == Action::middle) {
      add_share(sum.values, sum.columns, share);
    } else {
      if (action == Action::last) {
        UNROLL for (int j = 0; j < PIECE / 8; ++j)
          if (8 * j < sum.columns) add_four(share, j, __ldcg(sum.values + 128 * j + threadIdx.x % 128));
      }
      store_piece(rows_of(job), job.piece * PIECE, sum.columns, share);
    }
  }

  DEVICE Rows rows_of(const Job& job) const {
    const Tile& tile = job.tile;
    const int query = job.block * BLOCK_M + 64 * group, key = tile.first_key() + 64 * group;
    if (job.link.gradient == Gradient::dq) return dq_rows(p, tile.sequence, tile.batch, job.head, query);
    if (job.link.gradient == Gradient::dk) return dk_rows(p, tile.sequence, tile.batch, tile.kv_head, key);
    return dv_rows(p, tile.sequence, tile.batch, tile.kv_head, key);
  }

  // Adds the products of the ring's next stages. Each is released while the one after it is multiplied.
  template <Matmul MATMUL, int N>
  DEVICE void multiply(float (&d)[N], int stages) {
    u32 previous = 0;
    pin(d);
    _Pragma("unroll 1") for (int count = 0; count < stages; ++count) {
      shared.slots[ring.index].full.wait(ring.phase);
      issue<MATMUL>(d, first_stage.at(ring.index, sizeof(Stage)));
      mma_wait<1>();
      if (count > 0) shared.slots[previous].release();
      previous = ring.index;
      ring.advance();
    }
    mma_wait<0>();
    pin(d);
    if (stages > 0) shared.slots[previous].release();
  }

  template <Matmul MATMUL, int N>
  DEVICE void issue(float (&d)[N], Descriptor stage) const {
    const Descriptor own = stage.at(group, SQUARE), common = stage.at(GROUPS, SQUARE);
    auto along_rows = [](Descriptor square, int step) { return with_chunks(square, 16).at(step, 32); };
    auto down_columns = [](Descriptor square, int step) { return with_chunks(square, SQUARE).at(step, 16 * ROW); };
    mma_fence();
    UNROLL for (int step = 0; step < 4; ++step) {
      if constexpr (MATMUL == Matmul::scores) mma_scores(d, along_rows(own, step), along_rows(common, step), 1);
      else if constexpr (MATMUL == Matmul::dq) mma_dq(d, down_columns(own, step), down_columns(common, step), 1);
      else mma_dk_or_dv(d, along_rows(own, step), down_columns(common, step), 1);
    }
    mma_commit();
  }
};
