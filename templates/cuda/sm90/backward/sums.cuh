// ---- Sums across tiles ----------------------------------------------------------------------------------------------
// Each consumer warpgroup has an adder: one thread that waits for the warpgroup's turns and passes them on, so that
// the warpgroup itself never waits for L2. With STAGED it also moves the pieces, through shared memory.
struct Adder {
  const Params& p;
  Shared& shared;
  const int group;
  u32 phase = 0;

  DEVICE void run() {
    for (u32 count = 0;; ++count) {
      Slot& slot = shared.link_slots[count % LINKS];
      slot.full.wait(count / LINKS % 2);
      const Link link = shared.links[count % LINKS];
      slot.free.arrive();
      if (link.gradient == Gradient::none) break;

      const bool is_dq = link.gradient == Gradient::dq;
      const int pieces = is_dq ? DQ_PIECES : link.gradient == Gradient::dk ? K_PIECES : V_PIECES;
      _Pragma("unroll 1") for (int i = is_dq ? first_piece(link.owner, group) : 0; i < pieces; i += is_dq ? GROUPS : 1) {
        const u32 slab = is_dq ? link.number * (BLOCK_M / 64) + i / K_PIECES : link.number * GROUPS + group;
        serve(link, sum_of(p, link.gradient, slab, is_dq ? i % K_PIECES : i));
      }
    }
    await_stores_written();
  }

 private:
  DEVICE void serve(const Link& link, const Sum& sum) {
    Handover& handover = shared.handovers[group];
    const bool is_last = link.action == Action::last;
    if (link.action == Action::middle || is_last) {
      while (load_acquire(sum.counter) < link.turn) {}
      if (STAGED) fence_copies();
    }
    if (!STAGED) handover.turn.arrive();
    else if (is_last) load_bytes(shared.staging[group], sum.values, sum.bytes(), handover.turn);
    handover.done.wait(phase);
    phase ^= 1;

    if (STAGED) {
      if (link.action == Action::first) store_bytes(sum.values, shared.staging[group], sum.bytes());
      else if (!is_last) add_floats(sum.values, shared.staging[group], sum.bytes());
      await_stores_read();
      handover.free.arrive();
    }
    if (link.action == Action::first || link.action == Action::middle) {
      if (STAGED) {
        await_stores_written();
        fence_copies();
      }
      increment_release(sum.counter);
    }
  }
};

// A consumer warpgroup's side of the same.
struct Shares {
  Shared& shared;
  const int group;
  u32 turn_phase = 0, free_phase = 1;

  // Adds the share in `values` to its sum, or if it is the last, writes the gradient at `rows()` from `column` on.
  template <typename RowsOf>
  DEVICE void add(Action action, const Sum& sum, const float* values, int column, RowsOf rows) {
    float4* mine = (STAGED ? shared.staging[group] : sum.values) + threadIdx.x % 128;
    if (action == Action::only || action == Action::last) {
      const bool has_earlier = action == Action::last;
      if (has_earlier) await_turn();
      store_piece(rows(), column, sum.columns, [&](int j) {
        const float4 own = four_of(values, j);
        const float4 earlier = !has_earlier ? float4{} : STAGED ? mine[128 * j] : __ldcg(mine + 128 * j);
        return float4{earlier.x + own.x, earlier.y + own.y, earlier.z + own.z, earlier.w + own.w};
      });
      if (has_earlier) report_done();
    } else if (STAGED) {
      handover().free.wait(free_phase);
      UNROLL for (int j = 0; j < PIECE / 8; ++j)
        if (8 * j < sum.columns) mine[128 * j] = four_of(values, j);
      publish_shared();
      report_done();
    } else {
      if (action != Action::unordered) await_turn();
      UNROLL for (int j = 0; j < PIECE / 8; ++j) {
        if (8 * j >= sum.columns) continue;
        if (action == Action::first) mine[128 * j] = four_of(values, j);
        else add_atomically(mine + 128 * j, four_of(values, j));
      }
      if (action != Action::unordered) report_done();
    }
  }

 private:
  static DEVICE float4 four_of(const float* values, int j) {
    return {values[4 * j], values[4 * j + 1], values[4 * j + 2], values[4 * j + 3]};
  }
  DEVICE Handover& handover() const { return shared.handovers[group]; }
  DEVICE void await_turn() {
    handover().turn.wait(turn_phase);
    turn_phase ^= 1;
  }
  DEVICE void report_done() {
    __syncwarp();
    if (lane() == 0) handover().done.arrive();
    free_phase ^= 1;
  }
};
