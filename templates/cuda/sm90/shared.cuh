// ---- Shared memory --------------------------------------------------------------------------------------------------
constexpr int QK_STEPS = (DIM * QK_ELEMENT + 31) / 32;  // a wgmma takes 32 bytes of the inner axis
constexpr int QK_CHUNKS = (QK_LOADED + ROW - 1) / ROW, V_CHUNKS = (V_LOADED + 16 * SUM_IN_MATMUL + ROW - 1) / ROW;
constexpr int Q_CHUNK = BLOCK_M * ROW, KV_CHUNK = BLOCK_N * ROW;
constexpr int K_BYTES = QK_CHUNKS * KV_CHUNK, V_BYTES = V_CHUNKS * KV_CHUNK;
constexpr int K_STRIDE = SHARE_KV && V_BYTES > K_BYTES ? V_BYTES : K_BYTES, V_STRIDE = SHARE_KV ? K_STRIDE : V_BYTES;
constexpr int KV_BYTES = STAGES * (SHARE_KV ? K_STRIDE : K_STRIDE + V_STRIDE);
// The producer places a tile before it waits for that tile's Q buffer, and consumers read it until their epilogue.
constexpr int TILES = 4;
static_assert(TILES >= Q_STAGES + 2, "a tile would be overwritten while it is in use");

using QCursor = Cursor<Q_STAGES>;
using KVCursor = Cursor<STAGES, SHARE_KV ? 2 : 1>;
constexpr u32 FIRST_V = SHARE_KV;

struct Shared {
  char q[Q_STAGES][QK_CHUNKS * Q_CHUNK];
  char blocks[KV_BYTES + TMA_STORE * Q_CHUNK];  // K and V, then a chunk of the output on its way out
  Slot q_slots[Q_STAGES], kv_slots[2 * STAGES];
  Tile tiles[TILES];

  DEVICE char* k(u32 index) { return blocks + index * K_STRIDE; }
  DEVICE char* v(u32 index) { return k(SHARE_KV ? 0 : STAGES) + index * V_STRIDE; }
  DEVICE char* out(int row) { return blocks + KV_BYTES + row * ROW; }
  DEVICE Slot& k_slot(u32 index) { return kv_slots[index]; }
  DEVICE Slot& v_slot(u32 index) { return kv_slots[SHARE_KV ? index : STAGES + index]; }

  DEVICE void init_barriers() {
    for (Slot& slot : q_slots) slot.init(4 * GROUPS);
    for (Slot& slot : kv_slots) slot.init(4 * GROUPS);
  }

  // Writes, once, the columns that the matmuls read and no load touches: zeros that complete the last step of Q K^T,
  // and for SUM_IN_MATMUL columns of 1, 0, 1, 0, ... behind V: see `Softmax`.
  DEVICE void fill_margins() {
    if (QK_LOADED % 32) {
      for (int stage = 0; stage < Q_STAGES; ++stage) fill_piece(q[stage], BLOCK_M, QK_LOADED, 0);
      for (int stage = 0; stage < STAGES; ++stage) fill_piece(k(stage), BLOCK_N, QK_LOADED, 0);
    }
    if (SUM_IN_MATMUL) for (int stage = 0; stage < STAGES; ++stage) fill_piece(v(stage), BLOCK_N, V_LOADED, pack(1.f, 0.f));
  }

 private:
  static DEVICE void fill_piece(char* matrix, int rows, int byte, u32 bits) {
    for (int row = threadIdx.x; row < rows; row += THREADS)
      reinterpret_cast<uint4*>(matrix + (byte / ROW * rows + row) * ROW)[byte % ROW / 16 ^ row % 8] = {bits, bits, bits, bits};
  }
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the launcher's size does not match this layout");

constexpr int NO_MORE_TILES = -1;  // as a tile's batch
