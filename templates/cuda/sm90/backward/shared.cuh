// ---- Shared memory --------------------------------------------------------------------------------------------------
constexpr int Q_CHUNK = BLOCK_M * ROW, KV_CHUNK = BLOCK_N * ROW;
// A tile is read until its epilogue, after its K and V were released; a step until the dQ of the step after it.
constexpr int TILES = 4, STEPS = 8, LINKS = 8;
static_assert(TILES >= KV_STAGES + 2 && STEPS >= STAGES + 2 + DQ_GROUP * DS_STAGES, "a record would be overwritten while it is in use");

// Between a consumer warpgroup and its adder.
struct Handover {
  static constexpr u32 TURN_PHASE = 1, FREE_PHASE = 2, FIRST_PHASES = FREE_PHASE;
  Barrier turn;  // the earlier shares are summed and, if STAGED, the sum is in the staging buffer
  Barrier done;  // the warpgroup has written its share, or read the sum
  Barrier free;  // the staging buffer can be written
  unsigned short phases[4];  // with DQ_GROUP, where each warp of its last user left off: see `Shares`
};

struct Shared {
  char k[KV_STAGES][K_CHUNKS * KV_CHUNK], v[KV_STAGES][V_CHUNKS * KV_CHUNK];
  char q[STAGES][K_CHUNKS * Q_CHUNK], d_out[STAGES][V_CHUNKS * Q_CHUNK];
  char ds[DS_STAGES][BLOCK_M / 64 * KV_CHUNK];  // a row for each key
{% if stages_bias %}
  char bias[STAGES][GROUPS][Q_CHUNK];  // a row for each query. It comes and goes with Q
{% endif %}
  float4 staging[GROUPS][STAGED ? 16 * PIECE : 1];
  Statistics statistics[STAGES];  // they come and go with Q
  Slot kv_slots[KV_STAGES], q_slots[STAGES], do_slots[STAGES], ds_slots[DS_STAGES], link_slots[LINKS];
  Handover handovers[3];
  Tile tiles[TILES];  // announced by the barrier of K and V
  Step steps[STEPS];  // announced by Q's
  Link links[LINKS];  // for the adders

  DEVICE void init_barriers() {
    constexpr int WARPS = 4 * GROUPS;
    for (Slot& slot : kv_slots) init(slot, 2, WARPS + 4 * DQ_GROUP);
    for (Slot& slot : q_slots) init(slot, 2 + STAGES_BIAS, WARPS);
    for (Slot& slot : do_slots) init(slot, 1, WARPS);
    for (Slot& slot : ds_slots) init(slot, WARPS, DQ_GROUP ? 4 : WARPS);
    for (Slot& slot : link_slots) init(slot, 1, GROUPS);
    for (Handover& handover : handovers) {
      handover.turn.init(1);
      handover.done.init(4);
      handover.free.init(1);
      for (auto& phases : handover.phases) phases = Handover::FIRST_PHASES;
    }
  }

  // Writes, once, the zeros that complete the last 16 columns of a head, which no load touches.
  DEVICE void fill_margins() {
    if (DIM % 16) {
      for (auto& matrix : k) zero_piece(matrix, BLOCK_N, 2 * DIM);
      for (auto& matrix : q) zero_piece(matrix, BLOCK_M, 2 * DIM);
    }
    if (V_DIM % 16) {
      for (auto& matrix : v) zero_piece(matrix, BLOCK_N, 2 * V_DIM);
      for (auto& matrix : d_out) zero_piece(matrix, BLOCK_M, 2 * V_DIM);
    }
  }

 private:
  static DEVICE void init(Slot& slot, int writers, int readers) {
    slot.full.init(writers);
    slot.free.init(readers);
  }
  static DEVICE void zero_piece(char* matrix, int rows, int byte) {
    for (int row = threadIdx.x; row < rows; row += THREADS)
      reinterpret_cast<uint4*>(matrix + (byte / ROW * rows + row) * ROW)[byte % ROW / 16 ^ row % 8] = {0, 0, 0, 0};
  }
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the launcher's size does not match this layout");

// Where dK and dV do not fit in the registers together, a tile's steps are taken twice: for dV, then for dK and dQ.
enum class Pass { all, values, keys };
