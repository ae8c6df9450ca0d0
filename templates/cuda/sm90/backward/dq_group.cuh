// ---- The warpgroup for dQ -------------------------------------------------------------------------------------------
// It computes and delivers all of dQ, so that the consumers go straight from one step's dK to the next one's scores.
struct DqGroup {
  const Params& p;
  Shared& shared;
  Matmuls matmuls{shared, 0};
  Shares shares{shared, 0}, next_shares{shared, 1};  // its pieces go to the consumers' adders in turn
  u32 steps = 0;

  DEVICE void run() {
    for (u32 tiles = 0;; ++tiles) {
      matmuls.await_tile();
      const Tile& tile = shared.tiles[tiles % TILES];
      if (uniform(tile.batch) == NO_MORE_TILES) return;
      if (uniform(tile.has_steps)) take_steps(tile);
      matmuls.release_tile();
    }
  }

 private:
  // Once a tile's first dS is there, the consumers have delivered all of the tile before.
  DEVICE void take_steps(const Tile& tile) {
    matmuls.await_ds();
    shares.take_over();
    next_shares.take_over();
    _Pragma("unroll 1") for (;;) {
      const Step& step = shared.steps[steps++ % STEPS];
      Flags flags;
      _Pragma("unroll 1") for (int i = 0; i < DQ_PIECES; ++i) {
        float dq[PIECE / 2];
        matmuls.issue_dq(dq, i);
        flags = uniform(step.flags);
        finish_piece(tile, step, Action(flags.action), i, dq);
      }
      if (flags.ends_tile) break;
      matmuls.await_ds();
    }
    shares.hand_back();
    next_shares.hand_back();
  }

  DEVICE void finish_piece(const Tile& tile, const Step& step, Action action, int i, float (&dq)[PIECE / 2]) {
    const Sum sum = dq_sum_of(p, step.number, i);
    shares.await_room(action);
    await_product<0>(dq);
    if (i == DQ_PIECES - 1) matmuls.release_ds();
    shares.add(action, sum, dq, [&] {
      store_dq(p, tile.sequence, tile.batch, step.head, step.block, i, sum.columns, dq);
    });
    const u32 phases = shares.phases;
    shares.phases = next_shares.phases;
    next_shares.phases = phases;
    shares.group ^= 1;
    next_shares.group ^= 1;
  }
};
