// ---- Loader ---------------------------------------------------------------------------------------------------------
// All boxes have 64 columns. The first four maps' have a block's or a tile's rows, and the others' a slab of 64.
struct Maps {
  const TensorMap &q, &k, &v, &d_out, &q_slabs, &k_slabs, &do_slabs;

  DEVICE void prefetch() const {
    const TensorMap* const all[] = {&q, &k, &v, &d_out, &q_slabs, &k_slabs, &do_slabs};
    UNROLL for (const TensorMap* map : all) map->prefetch();
  }
};

// One thread keeps the ring of stages full.
struct Loader {
  static constexpr int NOTICE = 8;  // stages before a job's end, at which the planner looks for the next
  const Params& p;
  const Maps& maps;
  Shared& shared;
  Cursor<STAGES> ring;
  int until_notice;

  DEVICE void run() {
    for (Cursor<POSTS> at;; at.advance()) {
      Post& post = shared.posts[at.index];
      post.slot.full.wait(at.phase);
      const Job& job = post.job;
      if (job.task == Task::stop) return;

      until_notice = (job.task == Task::scores ? K_CHUNKS + V_CHUNKS : job.visited.slabs()) - NOTICE;
      if (until_notice <= 0) shared.wants_job.arrive();
      load_statistics(post);
      if (job.task == Task::scores) {
        load_scores(job, maps.k, maps.q, K_CHUNKS);
        load_scores(job, maps.v, maps.d_out, V_CHUNKS);
      } else {
        fence_copies();  // the cells were written by ordinary stores
        if (job.link.gradient == Gradient::dq) load_dq(job);
        else load_dk_or_dv(job);
      }
      post.slot.free.arrive();
    }
  }

 private:
  DEVICE void load_statistics(Post& post) const {
    UNROLL for (int i = 0; i < 2; ++i) {
      const Step& step = post.job.steps[i];
      if (post.job.task != Task::scores || !step.flags.active) post.loaded.arrive();
      else load_bytes(&post.statistics[i], statistics_of(p, step.number), sizeof(Statistics), post.loaded);
    }
  }

  DEVICE void load_scores(const Job& job, const TensorMap& of_keys, const TensorMap& of_queries, int chunks) {
    const int blocks = bool(job.steps[0].flags.active) + bool(job.steps[1].flags.active);
    _Pragma("unroll 1") for (int chunk = 0; chunk < chunks; ++chunk) {
      Stage& stage = shared.stages[ring.index];
      Barrier& full = claim(2 + 2 * blocks);
      load_box(stage.own, of_keys, 64 * chunk, job.tile.keys_at(job.tile.first_key(), BLOCK_N), full, false);
      UNROLL for (int i = 0; i < 2; ++i) {
        const Step& step = job.steps[i];
        if (!step.flags.active) continue;
        load_box(stage.common[2 * i], of_queries, 64 * chunk, job.tile.queries_at(step.head, step.block * BLOCK_M, BLOCK_M), full, false);
      }
    }
  }

  DEVICE void load_dk_or_dv(const Job& job) {
    const bool is_dk = job.link.gradient == Gradient::dk;
    for_each_slab(job.visited, [&](u32 line, int slab) {
      const auto& squares = is_dk ? job.cells[line].ds : job.cells[line].weights;
      const int head = job.head + line % p.fold, block = job.block + line / p.fold;
      const Place place = job.tile.queries_at(head, block * BLOCK_M + 64 * slab, 64);
      load_product(job, squares[0][slab], squares[1][slab], is_dk ? maps.q_slabs : maps.do_slabs, place);
    });
  }

  DEVICE void load_dq(const Job& job) {
    for_each_slab(job.visited, [&](u32 tile, int slab) {
      const auto& squares = job.cells[tile * Panel::lines(p)].ds[slab];
      const Place place = job.tile.keys_at(job.tile.first_key() + tile * BLOCK_N + 64 * slab, 64);
      load_product(job, squares[0], squares[1], maps.k_slabs, place);
    });
  }

  template <typename Load>
  static DEVICE void for_each_slab(Visited visited, Load load) {
    for (u32 left = visited.cells; left; left &= left - 1) {
      const u32 index = __ffs(left) - 1;
      _Pragma("unroll 1") for (int slab = 0; slab <= (visited.whole_cells >> index & 1); ++slab) load(index, slab);
    }
  }

  // Chunks beyond the head are left as they are: their columns of the product are never stored.
  DEVICE void load_product(const Job& job, const char* upper, const char* lower, const TensorMap& map, Place place) {
    const int first_chunk = job.piece * (PIECE / 64);
    const int chunks = min(PIECE / 64, (job.link.gradient == Gradient::dv ? V_CHUNKS : K_CHUNKS) - first_chunk);
    Stage& stage = shared.stages[ring.index];
    Barrier& full = claim(2 + chunks);
    copy_bytes(stage.own[0], upper, SQUARE, full);
    copy_bytes(stage.own[1], lower, SQUARE, full);
    UNROLL for (int i = 0; i < PIECE / 64; ++i)
      if (i < chunks) load_box(stage.common[i], map, 64 * (first_chunk + i), place, full, false);
  }

  DEVICE Barrier& claim(int squares) {
    Barrier& full = shared.slots[ring.index].claim(ring.phase);
    full.arrive_and_expect(squares * SQUARE);
    ring.advance();
    if (--until_notice == 0) shared.wants_job.arrive();
    return full;
  }
};
