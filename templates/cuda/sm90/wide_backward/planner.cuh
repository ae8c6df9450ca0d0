// ---- Planner and reporter -------------------------------------------------------------------------------------------
// One warp claims the block's jobs, passes over the empty ones, and posts each other once its cells can be used.
struct Planner {
  const Params& p;
  Shared& shared;
  int scored_round = -1, multiplied_rounds = 0;  // what is known to have ended

  DEVICE void run() {
    u32 phase = 0;
    for (Cursor<POSTS> at;; at.advance(), phase ^= 1) {
      Post& post = shared.posts[at.index];
      Barrier& full = post.slot.claim(at.phase);
      const bool has_job = find(post.job);
      if (!has_job) post.job.task = Task::stop;
      __syncwarp();
      if (lane() == 0) full.arrive();
      if (!has_job) return;
      shared.wants_job.wait(phase);  // a job that is claimed early would hold up those that wait for it
    }
  }

 private:
  DEVICE bool find(Job& job) {
    for (;;) {
      u64 number = 0;
      if (lane() == 0) number = atomicAdd(workspace_part<u64>(p, 0), 1);
      const Ticket ticket = Ticket::of(p, __shfl_sync(ALL_LANES, number, 0));
      if (ticket.is_beyond_last(p)) return false;
      if (!ticket.exists(p)) continue;
      if (describe(job, ticket)) {
        await_cells(ticket);
        return true;
      }
      if (lane() == 0) atomicAdd(ticket.ended(p), 1);
    }
  }

  // Scores overwrite the cells of earlier rounds, and products read those of their own.
  DEVICE void await_cells(const Ticket& ticket) {
    if (ticket.is_scores) {
      for (; multiplied_rounds <= ticket.round - p.buffers; ++multiplied_rounds)
        while (load_acquire(&progress_of(p, multiplied_rounds).products) < p.section * product_jobs(p)) {}
    } else if (scored_round != ticket.round) {
      while (load_acquire(&progress_of(p, ticket.round).scores) < p.section * score_jobs(p)) {}
      scored_round = ticket.round;
    }
  }

  // Each of these is false for a job with nothing to do.
  DEVICE bool describe(Job& job, const Ticket& ticket) const {
    const Panel panel = Panel::of(p, ticket.round * p.section + ticket.panel);
    if (panel.batch >= p.batch) return false;
    job.task = ticket.is_scores ? Task::scores : Task::product;
    job.tile = {panel.batch, panel.kv_head, panel.first_tile(p), 0, Sequence::of(p, panel.batch)};
    job.ended = ticket.ended(p);
    __syncwarp();
    if (ticket.is_scores) return describe_scores(job, panel, ticket.cells(p), ticket.job);
    if (ticket.job < key_jobs(p)) return describe_dk_or_dv(job, panel, ticket.cells(p), ticket.job);
    return describe_dq(job, panel, ticket.cells(p), ticket.job - key_jobs(p));
  }

  // A tile's pairs of lines are counted from the first that can see it.
  DEVICE bool describe_scores(Job& job, const Panel& panel, Cell* cells, u32 number) const {
    const Sequence& sequence = job.tile.sequence;
    const int pair = Panel::take_digit(number, ceil_div(Panel::lines(p), 2));
    const int tile = panel.first_tile(p) + number;
    const int first_line = max(seeing_tile(p, sequence, tile).first - panel.first_block(p), 0) * p.fold + 2 * pair;
    const Line line = line_of(panel, first_line + lane() % 2);
    const Visit visit = visit_in(panel, sequence, line, tile);
    if (!__any_sync(ALL_LANES, visit.active())) return false;

    if (lane() < 2) job.steps[lane()] = visit.active() ? Step::of(p, sequence, panel.batch, line.head, line.block, tile, visit) : Step{};
    job.tile.index = tile;
    job.cells = cells + number * Panel::lines(p) + first_line;
    return true;
  }

  // The chain has a link for each panel with queries in the tile's reach. With none, the first panels write the zeros.
  DEVICE bool describe_dk_or_dv(Job& job, const Panel& panel, Cell* cells, u32 number) const {
    const Sequence& sequence = job.tile.sequence;
    const int piece = Panel::take_digit(number, K_PIECES + V_PIECES);
    const int tile = panel.first_tile(p) + number;
    const Blocks splits = splits_of(seeing_tile(p, sequence, tile), p.span_blocks);
    if (tile * BLOCK_N >= (PACKED ? sequence.keys : p.kv_seq)) return false;
    if (panel.query_split < splits.first || panel.query_split >= splits.last) return false;

    const u32 turn = (panel.query_split - splits.first) * p.head_parts + panel.head_part;
    const Action action = action_in_chain(turn, (splits.last - splits.first) * p.head_parts);
    const Gradient gradient = piece < K_PIECES ? Gradient::dk : Gradient::dv;
    job.link = {key_tile_number(p, sequence, panel.batch, panel.kv_head, tile), turn, action, gradient};
    job.piece = piece < K_PIECES ? piece : piece - K_PIECES;
    job.tile.index = tile;
    job.head = panel.first_head(p);
    job.block = panel.first_block(p);
    job.cells = cells + number * Panel::lines(p);

    const Line line = line_of(panel, lane());
    job.visited = gather(visit_in(panel, sequence, line, tile), sequence.queries - line.block * BLOCK_M);
    return true;
  }

  // The last lines come first, as a causal call's are the longest. `prepare` zeros the dQ of one that sees no key.
  DEVICE bool describe_dq(Job& job, const Panel& panel, Cell* cells, u32 number) const {
    const Sequence& sequence = job.tile.sequence;
    const int piece = Panel::take_digit(number, K_PIECES);
    const int index = Panel::lines(p) - 1 - number;
    const Line line = line_of(panel, index);
    if (!line.is_in_panel || line.block * BLOCK_M >= sequence.queries) return false;
    if (!tiles_met(p, sequence, panel.batch, line.head, line.block)) return false;
    const Blocks splits = splits_of(seen_by_block(p, sequence, line.block, BLOCK_N), p.span_tiles);
    if (panel.key_split < splits.first || panel.key_split >= splits.last) return false;

    const u32 turn = panel.key_split - splits.first;
    const Action action = action_in_chain(turn, splits.last - splits.first);
    job.link = {query_block_number(p, sequence, panel.batch, line.head, line.block), turn, action, Gradient::dq};
    job.piece = piece;
    job.head = line.head;
    job.block = line.block;
    job.cells = cells + index;

    const int tile = panel.first_tile(p) + lane();
    job.visited = gather(lane() < p.span_tiles ? visit_in(panel, sequence, line, tile) : Visit{}, sequence.keys - tile * BLOCK_N);
    return true;
  }

  struct Line {
    int head, block;
    bool is_in_panel;
  };
  DEVICE Line line_of(const Panel& panel, u32 index) const {
    const int head = panel.first_head(p) + Panel::take_digit(index, p.fold);
    return {head, panel.first_block(p) + int(index), index < p.span_blocks && head < panel.end_head(p)};
  }

  DEVICE Visit visit_in(const Panel& panel, const Sequence& sequence, const Line& line, int tile) const {
    const bool exists = line.is_in_panel && line.block * BLOCK_M < sequence.queries && tile * BLOCK_N < sequence.keys;
    return exists ? visit_of(p, sequence, panel.batch, line.head, line.block, tile) : Visit{};
  }

  static DEVICE Visited gather(Visit own, int rows_left) {
    return {__ballot_sync(ALL_LANES, own.active()), __ballot_sync(ALL_LANES, own.active() && rows_left > 64)};
  }

  static DEVICE Blocks splits_of(Blocks blocks, u32 span) {
    return blocks.empty() ? Blocks{0, 1} : Blocks{int(blocks.first / span), ceil_div(blocks.last, span)};
  }
};

// One thread waits for a product's turn at its sum, and tells other blocks of each job's end. So the consumers never
// wait for L2.
struct Reporter {
  const Params& p;
  Shared& shared;

  DEVICE void run() {
    for (Cursor<POSTS> at;; at.advance()) {
      Post& post = shared.posts[at.index];
      post.slot.full.wait(at.phase);
      const Job& job = post.job;
      if (job.task == Task::stop) return;
      const Action action = job.task == Task::product ? job.link.action : Action::only;
      u32* const ended = job.ended;
      u32* const shares = job.sum(p, 0).counter;

      if (action == Action::middle || action == Action::last)
        while (load_acquire(shares) < job.link.turn) {}
      post.turn.arrive();
      post.done.wait(at.phase);
      post.slot.free.arrive();
      if (action == Action::first || action == Action::middle) increment_release(shares);
      increment_release(ended);
    }
  }
};
