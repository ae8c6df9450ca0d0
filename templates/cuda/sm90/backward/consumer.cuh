// ---- Consumer -------------------------------------------------------------------------------------------------------
using KeyGradient = float[DIM / 2];
using ValueGradient = float[V_DIM / 2];

// Beside dK, dV, any K and V, and addresses. With enough of them, a lone piece of dQ is issued while dK still runs.
constexpr int SPARE_REGISTERS = CONSUMER_REGISTERS - 24 - (DIM + V_DIM) / 4 * (2 + KV_IN_REGISTERS);
constexpr bool DQ_FOLLOWS_DK = EAGER && DQ_PIECES <= GROUPS && SPARE_REGISTERS >= PIECE / 2 + FRAGMENTS + 8;

// The warpgroups never meet at a barrier: they drift apart, so that one's exponentials run under another's matmuls.
struct Consumer {
  const Params& p;
  Shared& shared;
  const int warp;
  const int group = warp / 4;
  Matmuls matmuls{shared, group};
  Shares shares{shared, group};
  u32 steps = 0;

  DEVICE void run() {
    if (group == GROUPS - 1) pass_turn();
    for (u32 tiles = 0;; ++tiles) {
      matmuls.await_tile();
      const Tile& tile = shared.tiles[tiles % TILES];
      if (uniform(tile.batch) == NO_MORE_TILES) return;
      if (KV_IN_REGISTERS) matmuls.hold_tile(warp);
      if (SCHEDULE == Schedule::two_passes) {
        take_pass<Pass::values>(tile);
        take_pass<Pass::keys>(tile);
      } else if (PIPELINED) {
        take_pipelined(tile);
      } else {
        take_pass<Pass::all>(tile);
      }
    }
  }

 private:
  // With PING_PONG the warpgroups issue their matmuls in rotation. Each waits at a named barrier of its own.
  DEVICE void await_turn() {
    if (PING_PONG) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }
  DEVICE void pass_turn() {
    const int next = group == GROUPS - 1 ? 0 : group + 1;
    if (PING_PONG) asm volatile("bar.arrive %0, 256;" ::"r"(1 + next) : "memory");
  }

  DEVICE const Step& step_at(u32 count) const { return shared.steps[count % STEPS]; }
  DEVICE Weights await_step(const Tile& tile) {
    matmuls.await_q();
    const Step& step = step_at(steps);
    const Statistics& statistics = shared.statistics[matmuls.q.index];
    const char* bias = {{ "shared.bias[matmuls.q.index][group]" if stages_bias else "nullptr" }};
    return {p, tile, step, statistics, bias, Weights::flags_of(step, statistics), warp};
  }

  // Of the step whose dQ this warpgroup helps with now. With DQ_LAG that is the one before, whose dS has long been there.
  static DEVICE Flags due_flags(Flags before, Flags now) { return DQ_GROUP ? Flags{} : DQ_LAG ? before : now; }

  template <Pass PASS>
  DEVICE void take_pass(const Tile& tile) {
    KeyGradient dk = {};
    ValueGradient dv = {};
    bool more = uniform(tile.has_steps);
    Flags before = {};
    _Pragma("unroll 1") for (; more; ++steps) {
      const Weights weights = await_step(tile);
      const Flags due = due_flags(before, weights.flags);
      const Step& due_step = step_at(steps - DQ_LAG);
      more = !weights.flags.ends_tile;
      if (PASS == Pass::all && !is_idle(weights.flags)) {
        whole_step(weights, dk, dv, due_step, due);
      } else {
        if (is_idle(weights.flags)) skip_step<PASS>();
        else if (PASS == Pass::values) values_step(weights, dv);
        else keys_step(weights, dk);
        if (PASS != Pass::values && due.active) compute_dq(tile, due_step, due);
      }
      matmuls.q.advance();
      before = weights.flags;
    }
    if (PASS != Pass::values && DQ_LAG && !DQ_GROUP && before.active) compute_dq(tile, step_at(steps - 1), before);
    if (PASS != Pass::values) matmuls.release_tile();
    if (PASS != Pass::keys) deliver(tile, Gradient::dv, dv);
    if (PASS != Pass::values) deliver(tile, Gradient::dk, dk);
  }

  DEVICE void whole_step(const Weights& weights, KeyGradient& dk, ValueGradient& dv, const Step& due_step, Flags due) {
    Scores s;
    Fragments ds;
    const AllQueries early_lse = weights.lse();
    matmuls.issue_s(s);
    from_s_to_ds(weights, early_lse, s, dv, ds);
    matmuls.issue_dk(dk, ds);
    matmuls.share_ds(ds, warp);
    await_product<1>(dv);
    matmuls.release_d_out();

    const int first = due.active ? first_piece(due.owner, group) : DQ_PIECES;
    if (DQ_FOLLOWS_DK && first < DQ_PIECES) {
      float dq[PIECE / 2];
      matmuls.await_ds();
      matmuls.issue_dq(dq, first);
      await_product<1>(dk);
      matmuls.release_q();
      finish_piece<0>(weights.tile, due_step, due, first, dq);
    } else {
      await_product<0>(dk);
      matmuls.release_q();
      if (due.active && DQ_FOLLOWS_DK) matmuls.release_ds();
      else if (due.active) compute_dq(weights.tile, due_step, due);
    }
  }

  DEVICE void take_pipelined(const Tile& tile) {
    KeyGradient dk = {};
    ValueGradient dv = {};
    bool more = uniform(tile.has_steps);
    Flags before = {};
    await_turn();
    _Pragma("unroll 1") for (; more; ++steps) {
      const Weights weights = await_step(tile);
      const Flags due = due_flags(before, weights.flags);
      const Step& due_step = step_at(steps - DQ_LAG);
      more = !weights.flags.ends_tile;
      if (is_idle(weights.flags)) {
        await_product<0>(dk);
        if (before.active) matmuls.release_previous_q();
        pass_turn();
        await_turn();
        matmuls.await_d_out();
        matmuls.release_d_out();
        matmuls.share_ds({}, warp);
        if (due.active) compute_dq(tile, due_step, due);
      } else {
        Scores s;
        Fragments ds;
        const AllQueries early_lse = weights.lse();
        matmuls.issue_s(s);
        await_product<1>(dk);
        if (before.active) matmuls.release_previous_q();
        from_s_to_ds(weights, early_lse, s, dv, ds);
        matmuls.share_ds(ds, warp);

        if (!DQ_GROUP && SPARE_REGISTERS < PIECE / 2 + 2 * FRAGMENTS) await_product<0>(dv);
        const int first = due.active ? first_piece(due.owner, group) : DQ_PIECES;
        float dq[PIECE / 2];
        if (first < DQ_PIECES) {
          matmuls.await_ds();
          matmuls.issue_dq(dq, first);
          matmuls.issue_dk(dk, ds);
          await_product<2>(dv);
          matmuls.release_d_out();
          finish_piece<1>(tile, due_step, due, first, dq);
          if (DQ_PIECES > GROUPS) compute_pieces(tile, due_step, due, first + GROUPS);
        } else {
          matmuls.issue_dk(dk, ds);
          await_product<1>(dv);
          matmuls.release_d_out();
          if (due.active) matmuls.release_ds();
        }
      }
      matmuls.q.advance();
      before = weights.flags;
    }
    pass_turn();
    await_product<0>(dk);
    pin(dv);
    if (before.active) matmuls.release_previous_q();
    if (DQ_LAG && !DQ_GROUP && before.active) compute_dq(tile, step_at(steps - 1), before);
    matmuls.release_tile();
    deliver(tile, Gradient::dv, dv);
    deliver(tile, Gradient::dk, dk);
  }

  // Takes a step from where S has been issued to where dV has been, and dS is in registers.
  DEVICE void from_s_to_ds(const Weights& weights, const AllQueries& early_lse, Scores& s, ValueGradient& dv, Fragments& ds) {
    if (SCHEDULE == Schedule::batched) batched(weights, early_lse, s, dv, ds);
    else if (SCHEDULE == Schedule::overlapped) overlapped(weights, early_lse, s, dv, ds);
    else frugal(weights, early_lse, s, dv, ds);
  }

  // All work on single elements comes in one stretch, in which the multiply-adds fill the exponentials' gaps.
  DEVICE void batched(const Weights& weights, const AllQueries& early_lse, Scores& s, ValueGradient& dv, Fragments& ds) {
    Scores dp;
    Fragments rounded;
    matmuls.await_d_out();
    matmuls.issue_dp(dp);
    pass_turn();
    await_product<1>(s);
    weights.score(s, EAGER ? early_lse : weights.lse());
    const AllQueries early_delta = weights.delta();
    const Weights::Keys keys = weights.keys();
    await_product<0>(dp);
    const AllQueries delta = EAGER ? early_delta : weights.delta();
    UNROLL for (int first = 0; first < SCORES; first += 8) {
      weights.weigh(s, rounded, keys, first);
      weights.differentiate(s, dp, delta, ds, first);
    }
    await_turn();
    matmuls.issue_dv(dv, rounded);
  }

  // The weights are computed under dP, and their gradients under dV.
  DEVICE void overlapped(const Weights& weights, const AllQueries& early_lse, Scores& s, ValueGradient& dv, Fragments& ds) {
    Scores dp;
    Fragments rounded;
    matmuls.await_d_out();
    matmuls.issue_dp(dp);
    await_product<1>(s);
    weights.score(s, EAGER ? early_lse : weights.lse());
    weights.weigh(s, rounded);
    matmuls.issue_dv(dv, rounded);
    await_product<1>(dp);
    weights.differentiate(s, dp, weights.delta(), ds);
  }

  // S and dP take turns in the same registers, and the factors of dS wait in 16 bits.
  DEVICE void frugal(const Weights& weights, const AllQueries& early_lse, Scores& s, ValueGradient& dv, Fragments& ds) {
    Scores dp;
    Fragments rounded, factors;
    await_product<0>(s);
    weights.score(s, EAGER ? early_lse : weights.lse());
    weights.weigh(s, rounded);
    Weights::pack_factors(s, rounded, factors);
    const AllQueries early_delta = weights.delta();
    matmuls.await_d_out();
    matmuls.issue_dp(dp);
    matmuls.issue_dv(dv, rounded);
    await_product<1>(dp);
    weights.differentiate(factors, dp, EAGER && SPARE_REGISTERS >= 2 * SCORES ? early_delta : weights.delta(), ds);
  }

  DEVICE void values_step(const Weights& weights, ValueGradient& dv) {
    Scores s;
    Fragments rounded;
    matmuls.issue_s(s);
    await_product<0>(s);
    weights.score(s, weights.lse());
    weights.weigh(s, rounded);
    matmuls.release_q();
    matmuls.await_d_out();
    matmuls.issue_dv(dv, rounded);
    await_product<0>(dv);
    matmuls.release_d_out();
  }

  DEVICE void keys_step(const Weights& weights, KeyGradient& dk) {
    Scores s, dp;
    Fragments unused, ds;
    matmuls.issue_s(s);
    matmuls.await_d_out();
    matmuls.issue_dp(dp);
    await_product<1>(s);
    weights.score(s, weights.lse());
    weights.weigh(s, unused);
    await_product<0>(dp);
    matmuls.release_d_out();
    weights.differentiate(s, dp, weights.delta(), ds);
    matmuls.issue_dk(dk, ds);
    matmuls.share_ds(ds, warp);
    await_product<0>(dk);
    matmuls.release_q();
  }

  // Whether the block sees none of this warpgroup's keys, as in half of a tile on the diagonal.
  DEVICE bool is_idle(Flags flags) const {
    return GROUPS > 1 && (CAUSAL || WINDOW || RAGGED || MASK) && !(flags.active >> group & 1);
  }

  template <Pass PASS>
  DEVICE void skip_step() {
    matmuls.release_q();
    matmuls.await_d_out();
    matmuls.release_d_out();
    if (PASS != Pass::values) matmuls.share_ds({}, warp);
  }

  DEVICE void compute_dq(const Tile& tile, const Step& step, Flags flags) {
    const int first = first_piece(flags.owner, group);
    if (first < DQ_PIECES) matmuls.await_ds();
    else matmuls.release_ds();
    compute_pieces(tile, step, flags, first);
  }

  DEVICE void compute_pieces(const Tile& tile, const Step& step, Flags flags, int first) {
    _Pragma("unroll 1") for (int i = first; i < DQ_PIECES; i += GROUPS) {
      float dq[PIECE / 2];
      matmuls.issue_dq(dq, i);
      finish_piece<0>(tile, step, flags, i, dq);
      if (DQ_PIECES <= GROUPS) break;
    }
  }

  // Delivers a piece of dQ that has been issued, and PENDING other matmuls after it.
  template <int PENDING>
  DEVICE void finish_piece(const Tile& tile, const Step& step, Flags flags, int i, float (&dq)[PIECE / 2]) {
    shares.await_room(Action(flags.action));
    await_product<PENDING>(dq);
    if (i + GROUPS >= DQ_PIECES) matmuls.release_ds();
    const Sum sum = dq_sum_of(p, step.number, i);
    shares.add(Action(flags.action), sum, dq, [&] {
      store_dq(p, tile.sequence, tile.batch, step.head, step.block, i, sum.columns, dq);
    });
  }

  template <int N>
  DEVICE void deliver(const Tile& tile, Gradient gradient, float (&values)[N]) {
    const Link link = link_of(p, tile, gradient);
    const Action action = Action(uniform(int(link.action)));
    const int key = tile.first_key() + 64 * group;
    const bool borrows_adder = DQ_GROUP && action != Action::only && action != Action::apart;
    if (borrows_adder) {
      matmuls.await_tile_released();
      shares.take_over();
    }
    UNROLL for (int piece = 0; piece * PIECE < 2 * N; ++piece) {
      const Sum sum = sum_of(p, gradient, link.number * GROUPS + group, piece);
      if (action == Action::apart) {
        store_share(sum.values, sum.columns, values + piece * PIECE / 2);
        continue;
      }
      shares.await_room(action);
      shares.add(action, sum, values + piece * PIECE / 2, [&] {
        const Rows rows = gradient == Gradient::dk ? dk_rows(p, tile.sequence, tile.batch, tile.kv_head, key)
                                                   : dv_rows(p, tile.sequence, tile.batch, tile.kv_head, key);
        store_piece(rows, piece * PIECE, sum.columns, values + piece * PIECE / 2);
      });
    }
    if (borrows_adder) shares.hand_back();
  }
};
