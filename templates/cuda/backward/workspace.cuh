// ---- Workspace ------------------------------------------------------------------------------------------------------
constexpr int K_CHUNKS = (DIM + 63) / 64, V_CHUNKS = (V_DIM + 63) / 64;  // of 64 columns

// What `prepare` works out for each query of a block. A thread's four of every 16 queries lie side by side.
struct __align__(16) Statistics {
  float lse[BLOCK_M];  // times log2(e); +inf for a row that takes no part, which makes its weights 0
  float delta[BLOCK_M];  // D = rowsum(dO * O) - dLSE, over dropout's gain
  u32 dropout_words[DROPOUT ? BLOCK_M : 4];
{% if can_swamp %}
  float top[BLOCK_M];  // taken from the scores before `lse` is; 0 unless the row is swamped: see swamped_rows.cuh.j2
  u32 has_swamped_rows;
{% endif %}

  static DEVICE int place_of(int query) { return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2; }
};

// Gradients are summed in pieces of 64 rows by PIECE columns, which lie in memory as they do in a warpgroup's
// registers: thread t's floats 4j, ..., 4j + 3 are float4 number 128j + t.
constexpr int K_PIECES = (DIM + PIECE - 1) / PIECE, V_PIECES = (V_DIM + PIECE - 1) / PIECE;
constexpr int DQ_PIECES = BLOCK_M / 64 * K_PIECES;
enum class Gradient : unsigned char { dq, dk, dv, none };

struct Sum {
  float4* values;
  u32* counter;  // of the shares that have been added
  int columns;
  DEVICE u32 bytes() const { return 64 * columns * sizeof(float); }
};

// The parts of the workspace begin at multiples of 256 bytes.
template <typename T>
DEVICE T* workspace_part(const Params& p, int start) { return reinterpret_cast<T*>(p.workspace + i64(start) * 64); }
DEVICE u32* tickets(const Params& p) { return workspace_part<u32>(p, 0); }
DEVICE Statistics* statistics_of(const Params& p, u32 block) { return workspace_part<Statistics>(p, p.statistics_at) + block; }

// Piece number `piece` of 64 rows, which are the `slab`-th of all slabs of that gradient.
DEVICE Sum sum_of(const Params& p, Gradient gradient, u32 slab, int piece) {
  const bool is_dq = gradient == Gradient::dq, is_dv = gradient == Gradient::dv;
  const int column = piece * PIECE;
  const i64 first_column = is_dq ? i64(slab) * DIM + column : i64(slab) * (DIM + V_DIM) + is_dv * DIM + column;
  const u32 counter = is_dq ? slab * K_PIECES + piece : slab * (K_PIECES + V_PIECES) + is_dv * K_PIECES + piece;
  return {workspace_part<float4>(p, is_dq ? p.dq_sums_at : p.kv_sums_at) + 16 * first_column,
          workspace_part<u32>(p, is_dq ? p.dq_counters_at : p.kv_counters_at) + counter,
          min(PIECE, (is_dv ? V_DIM : DIM) - column)};
}

// Piece number `i` of the dQ of query block number `block`.
DEVICE Sum dq_sum_of(const Params& p, u32 block, int i) {
  Sum sum = sum_of(p, Gradient::dq, block * (BLOCK_M / 64) + i / K_PIECES, i % K_PIECES);
  if (DIM % PIECE == 0) sum.columns = PIECE;
  return sum;
}

// Numbers the blocks of queries of all heads and sequences, and the tiles of keys likewise. In a packed batch a
// sequence's first is found from its start alone, which leaves at most one unused between two sequences.
DEVICE u32 first_block(int batch, int start, int rows) { return u32(start) / rows + batch; }
DEVICE u32 query_block_number(const Params& p, const Sequence& sequence, int batch, int head, int block) {
  if (PACKED) return head * p.query_blocks + first_block(batch, sequence.q_start, BLOCK_M) + block;
  return (batch * p.heads + head) * p.query_blocks + block;
}
DEVICE u32 key_tile_number(const Params& p, const Sequence& sequence, int batch, int kv_head, int tile) {
  if (PACKED) return kv_head * p.key_tiles + first_block(batch, sequence.kv_start, BLOCK_N) + tile;
  return (batch * p.kv_heads + kv_head) * p.key_tiles + tile;
}
