// ---- Matmuls --------------------------------------------------------------------------------------------------------
// A warp owns SLABS slabs of 16 rows. Each fragment of K or V that it loads serves them all.
constexpr int DIM_STEPS = (DIM + 15) / 16, KEY_STEPS = BLOCK_N / 16, COLUMN_STEPS = (V_TILE + 15) / 16;
using Scores = float[SLABS][BLOCK_N / 2];
using Weights = u32[SLABS][BLOCK_N / 4];
using Output = float[SLABS][V_TILE / 2];

// Loads COUNT fragments and uses each in turn, with HELD of them in registers: the loads run ahead of the mma.
template <int COUNT, int HELD, class Load, class Use>
DEVICE void stream_fragments(Load load, Use use) {
  u32 fragments[HELD][4];
  UNROLL for (int next = 0; next < COUNT + HELD - 1; ++next) {
    if (next < COUNT) load(fragments[next % HELD], next);
    if (const int i = next - (HELD - 1); i >= 0) use(fragments[i % HELD], i);
  }
}

// A warp's rows of Q. The constructor starts the whole tile's copy, and `acquire` ends it.
class Queries {
  Copy<BLOCK_M, DIM> copy;
  QTile own_rows;
  u32 fragments[Q_IN_REGISTERS ? DIM_STEPS : 2][SLABS][4];

  DEVICE auto& fragments_of(int step) { return fragments[Q_IN_REGISTERS ? step : step % 2]; }
  DEVICE void load(int step) {
    UNROLL for (int slab = 0; slab < SLABS; ++slab) own_rows.load_left(fragments_of(step)[slab], slab, step);
  }

 public:
  DEVICE Queries(const Params& p, const Tile& tile, int first_row) : own_rows{Q_START + first_row * DIM * 2u} {
    const unsigned short* q = p.q + tile.batch * p.q_batch + tile.sequence.q_start * p.q_row + copy.column();
    auto query = [&](int down) { return tile.query(p, copy.row() + down); };
    auto source = [&](int down) { return q + tile.head(p, copy.row() + down) * p.q_head + query(down) * p.q_row; };
    copy.start({Q_START}, source, [&](int down, int) { return query(down) < tile.sequence.queries; });
    if (ASYNC_COPY) commit_copies();
  }

  DEVICE void acquire(const Pipeline& pipeline) {
    if constexpr (ASYNC_COPY) pipeline.await_earlier_copies();
    else copy.store({Q_START});
    __syncthreads();
    if (Q_IN_REGISTERS) {
      UNROLL for (int step = 0; step < DIM_STEPS; ++step) load(step);
    }
  }

  // s += q * k^T
  DEVICE void multiply(Scores& s, KTile k) {
    constexpr int COUNT = DIM_STEPS * KEY_STEPS;
    if (!Q_IN_REGISTERS) load(0);
    stream_fragments<COUNT, ALL_K_FRAGMENTS ? COUNT : 2>(
        [&](u32* to, int i) { k.load_right_transposed(to, i % KEY_STEPS, i / KEY_STEPS); },
        [&](const u32* keys, int i) {
          const int step = i / KEY_STEPS, key_step = i % KEY_STEPS;
          if (!Q_IN_REGISTERS && key_step == 0 && step + 1 < DIM_STEPS) load(step + 1);
          UNROLL for (int slab = 0; slab < SLABS; ++slab) {
            UNROLL for (int half = 0; half < 2; ++half) {
              float* scores = s[slab] + 8 * key_step + 4 * half;
              if (k.is_narrow(step)) mma_k8(scores, fragments_of(step)[slab], keys + half);
              else mma_k16(scores, fragments_of(step)[slab], keys + 2 * half);
            }
          }
        });
  }
};

// o += weights * v
DEVICE void accumulate(Output& o, const Weights& weights, VTile v) {
  stream_fragments<KEY_STEPS * COLUMN_STEPS, 2>(
      [&](u32* to, int i) { v.load_right(to, i / COLUMN_STEPS, i % COLUMN_STEPS); },
      [&](const u32* values, int i) {
        const int key_step = i / COLUMN_STEPS, step = i % COLUMN_STEPS;
        UNROLL for (int slab = 0; slab < SLABS; ++slab) {
          mma_k16(o[slab] + 8 * step, weights[slab] + 4 * key_step, values);
          if (!v.is_narrow(step)) mma_k16(o[slab] + 8 * step + 4, weights[slab] + 4 * key_step, values + 2);
        }
      });
}
