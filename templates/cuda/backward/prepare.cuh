// ---- Prepare --------------------------------------------------------------------------------------------------------
constexpr float SWAMPING_LSE = 4096.f;  // from here on, its rounding would show in the gradients

DEVICE float dot(uint4 a, uint4 b) {
  auto pair = [](u32 x, u32 y) { return fmaf(unpack(x).x, unpack(y).x, unpack(x).y * unpack(y).y); };
  return (pair(a.x, b.x) + pair(a.y, b.y)) + (pair(a.z, b.z) + pair(a.w, b.w));
}

// Whether any of the eight threads that share a row has an element that is not zero.
template <int CHUNKS>
DEVICE bool any_in_row(const uint4 (&chunks)[CHUNKS]) {
  u32 bits = 0;
  for (const uint4& chunk : chunks) bits |= chunk.x | chunk.y | chunk.z | chunk.w;
  return __ballot_sync(ALL_LANES, bits & 0x7fff7fff) >> (lane() & ~7) & 0xff;
}

// Eight threads share a row. They take as many rows in a sweep as their registers hold.
constexpr int ROWS_AT_ONCE = ROW_THREADS / 8;
constexpr int SWEEP_ROWS = V_CHUNKS > 4 ? ROWS_AT_ONCE : V_CHUNKS > 2 ? 2 * ROWS_AT_ONCE : BLOCK_M;

// All loads are issued before the first is used. Says whether one of this thread's rows is swamped.
DEVICE bool sweep_rows(const Params& p, const QueryBlock& block, int first_row) {
  constexpr int ROUNDS = SWEEP_ROWS / ROWS_AT_ONCE;
  const Sequence& sequence = block.sequence;
  const i64 lse_head = ((PACKED ? 0 : i64(block.batch) * p.heads) + block.head) * p.q_rows;
  uint4 out[ROUNDS][V_CHUNKS] = {}, d_out[ROUNDS][V_CHUNKS] = {};
  float lse[ROUNDS], d_lse[ROUNDS];
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    const int query = block.top() + first_row + round * ROWS_AT_ONCE + threadIdx.x / 8, row = sequence.q_start + query;
    const bool exists = query < sequence.queries;
    const unsigned short* out_row = p.saved_out + block.batch * p.out_batch + block.head * p.out_head + row * p.out_row;
    const unsigned short* do_row = p.d_out + block.batch * p.d_out_batch + block.head * p.d_out_head + row * p.d_out_row;
    UNROLL for (int chunk = 0; chunk < V_CHUNKS; ++chunk) {
      const int column = 64 * chunk + threadIdx.x % 8 * 8;
      if (!exists || column >= V_DIM) continue;
      out[round][chunk] = __ldcs(reinterpret_cast<const uint4*>(out_row + column));
      d_out[round][chunk] = *reinterpret_cast<const uint4*>(do_row + column);
    }
    lse[round] = exists ? p.saved_lse[lse_head + row] : -INF;
    d_lse[round] = exists && p.d_lse ? p.d_lse[lse_head + row] : 0.f;
  }

  Statistics& statistics = *statistics_of(p, block.number(p));
  bool has_swamped_rows = false;
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    float delta = 0;
    UNROLL for (int chunk = 0; chunk < V_CHUNKS; ++chunk) delta += dot(out[round][chunk], d_out[round][chunk]);
    UNROLL for (int bit = 1; bit < 8; bit *= 2) delta += __shfl_xor_sync(ALL_LANES, delta, bit);
    const bool is_swamped = CAN_SWAMP && fabsf(lse[round]) > SWAMPING_LSE;
    const bool has_gradient = !CAN_SWAMP || any_in_row(d_out[round]) || d_lse[round] != 0;
    if (threadIdx.x % 8) continue;
    const int query = first_row + round * ROWS_AT_ONCE + threadIdx.x / 8, place = Statistics::place_of(query);
    const bool takes_part = lse[round] != -INF && (has_gradient || !is_swamped);  // padding is spared the new sum
    has_swamped_rows |= takes_part && is_swamped;
    statistics.lse[place] = !takes_part ? INF : is_swamped ? 0.f : LOG2_E * lse[round];
{% if can_swamp %}
    statistics.top[place] = takes_part && is_swamped ? lse[round] : 0.f;
{% endif %}
    statistics.delta[place] = takes_part ? (delta - d_lse[round]) * (DROPOUT ? 1 - p.dropout : 1.f) : 0.f;
    if (DROPOUT) statistics.dropout_words[place] = Dropout::of(p.dropout_seed, block.batch, block.head).row_word(block.top() + query);
  }
  return has_swamped_rows;
}

DEVICE void write_statistics(const Params& p, const QueryBlock& block) {
  bool has_swamped_rows = false;
  _Pragma("unroll 1") for (int row = 0; row < BLOCK_M; row += SWEEP_ROWS) has_swamped_rows |= sweep_rows(p, block, row);
{% if can_swamp %}

  Statistics& statistics = *statistics_of(p, block.number(p));
  has_swamped_rows = __syncthreads_or(has_swamped_rows);
  if (threadIdx.x == 0) statistics.has_swamped_rows = has_swamped_rows;
  const int slab = threadIdx.x / 32 * 16;
  if (has_swamped_rows && slab < BLOCK_M) SwampedSlab(p, block, slab).sum_anew(statistics);
{% endif %}
}

// Of a block that sees no key.
DEVICE void zero_dq(const Params& p, const QueryBlock& block) {
  const Rows rows = dq_rows(p, block.sequence, block.batch, block.head, block.top());
  for (int i = threadIdx.x; i < min(rows.count, BLOCK_M) * (DIM / 8); i += ROW_THREADS)
    reinterpret_cast<uint4*>(rows.first + i / (DIM / 8) * rows.stride)[i % (DIM / 8)] = {0, 0, 0, 0};
}
{% if ragged == "packed" %}

DEVICE void fill_spare_gradients(const Params& p) {
  if (blockIdx.x >= MOST_FILLING_BLOCKS) return;
  const int warp = (blockIdx.x * ROW_THREADS + threadIdx.x) / 32, warps = min(gridDim.x, MOST_FILLING_BLOCKS) * ROW_THREADS / 32;
  const SpareRows<Side::queries> queries(p, warp, warps);
  queries.for_each([&](int row) { queries.fill_row<DIM>(p.dq + row * p.dq_row, p.dq_head, p.heads); });
  const SpareRows<Side::keys> keys(p, warp, warps);
  keys.for_each([&](int row) {
    keys.fill_row<DIM>(p.dk + row * p.dk_row, p.dk_head, p.kv_heads);
    keys.fill_row<V_DIM>(p.dv + row * p.dv_row, p.dv_head, p.kv_heads);
  });
}
{% endif %}

// Works out each query's statistics, and zeros the counters and the gradients that the main kernel does not write.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) prepare(const __grid_constant__ Params p) {
  await_previous_kernel();
  const QueryBlock block = QueryBlock::of(p);
  if (block.exists()) {
    const int shares = block.shares(p);
    if (shares > 0) write_statistics(p, block);
    else zero_dq(p, block);
{% if mask_gradient == "unsummed" %}
    zero_unvisited_mask_gradient(p, block.sequence, block.batch, block.head, block.index);
{% endif %}
    if (!ORDERED && shares > 1) {
      float4* sums = dq_sum_of(p, block.number(p), 0).values;
      for (int i = threadIdx.x; i < BLOCK_M * DIM / 4; i += ROW_THREADS) sums[i] = {0, 0, 0, 0};
    }
  }

  // The ticket, the counters and the mask's sums are all that lies before the statistics.
  for (i64 i = i64(blockIdx.x) * ROW_THREADS + threadIdx.x; i < 64 * i64(p.statistics_at); i += i64(gridDim.x) * ROW_THREADS)
    tickets(p)[i] = 0;
{% if ragged == "packed" %}
  fill_spare_gradients(p);
{% endif %}
}
