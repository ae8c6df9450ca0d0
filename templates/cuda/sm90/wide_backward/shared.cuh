// ---- Shared memory --------------------------------------------------------------------------------------------------
// The operands of 64 elements of a matmul's inner axis: a square for each warpgroup, and four that both use.
struct Stage {
  char own[GROUPS][SQUARE], common[4][SQUARE];
};

// Where a job is posted for all other warps.
constexpr int POSTS = 3;
struct Post {
  Statistics statistics[2];
  Slot slot;
  Barrier loaded;  // the statistics have arrived
  Barrier turn;  // the earlier shares of a product are summed
  Barrier done;  // the consumers have stored their results
  Job job;
};

struct Shared {
  Stage stages[STAGES];
  uint4 staging[4 * GROUPS][16 * ROW / sizeof(uint4)];  // a warp's rows of a square, on their way to the workspace
  Post posts[POSTS];
  Slot slots[STAGES];
  Barrier wants_job;  // the loader is near the end of its job

  DEVICE void init_barriers() {
    for (Slot& slot : slots) slot.init(4 * GROUPS);
    for (Post& post : posts) {
      post.slot.init(2);  // the loader and the reporter, who answers for the consumers
      post.loaded.init(2);
      post.turn.init(1);
      post.done.init(4 * GROUPS);
    }
    wants_job.init(1);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's size does not hold this layout");
