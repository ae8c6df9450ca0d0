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
        serve(link, is_dq ? dq_sum_of(p, link.number, i) : sum_of(p, link.gradient, link.number * GROUPS + group, i));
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
      publish_shared();  // on behalf of the warpgroup, which need not wait for its stores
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
  int group;
  u32 phases = Handover::FIRST_PHASES;

  // Waits until a share can be staged. Call it before each `add`, best while a matmul still runs.
  DEVICE void await_room(Action action) const {
    if (STAGED && action != Action::only && action != Action::last) handover().free.wait(phases / Handover::FREE_PHASE);
  }

  // Adds the share in `values` to its sum, or if it is the last, makes `values` the total and calls `write`.
  template <typename Write>
  DEVICE void add(Action action, const Sum& sum, float* values, Write write) {
    float4* const sums = STAGED ? shared.staging[group] : sum.values;
    if (action == Action::only || action == Action::last) {
      if (action == Action::last) {
        await_turn();
        UNROLL for (int j = 0; j < PIECE / 8; ++j) {
          const float4* const earlier = sums + 128 * j + threadIdx.x % 128;
          if (8 * j < sum.columns) add_four(values, j, STAGED ? *earlier : __ldcg(earlier));
        }
        report_done();
      }
      write();
    } else if (STAGED) {
      store_share(sums, sum.columns, values);
      report_done();
    } else if (action == Action::unordered) {
      add_share(sums, sum.columns, values);
    } else {
      await_turn();
      if (action == Action::first) store_share(sums, sum.columns, values);
      else add_share(sums, sum.columns, values);
      report_done();
    }
  }

  // With DQ_GROUP, that warpgroup has the adders during a tile, and the others at its end.
  DEVICE void take_over() { phases = handover().phases[threadIdx.x / 32 % 4]; }
  DEVICE void hand_back() const {
    __syncwarp();
    handover().phases[threadIdx.x / 32 % 4] = phases;
  }

 private:
  DEVICE Handover& handover() const { return shared.handovers[group]; }
  DEVICE void await_turn() {
    handover().turn.wait(phases & Handover::TURN_PHASE);
    phases ^= Handover::TURN_PHASE;
  }
  DEVICE void report_done() {
    __syncwarp();
    if (lane() == 0) handover().done.arrive();
    phases ^= Handover::FREE_PHASE;
  }
};
