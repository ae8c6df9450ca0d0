// ---- Finish ---------------------------------------------------------------------------------------------------------
// Turns the unordered sums into dQ. A warpgroup takes 64 queries, as it did when it added to them.
extern "C" __global__ void __launch_bounds__(2 * BLOCK_M) finish(const __grid_constant__ Params p) {
  await_previous_kernel();
  const QueryBlock block = QueryBlock::of(p);
  if (!block.exists() || block.shares(p) < 2) return;
  const int slab = threadIdx.x / 128;
  const Rows rows = dq_rows(p, block.sequence, block.batch, block.head, block.top() + 64 * slab);
  UNROLL for (int piece = 0; piece < K_PIECES; ++piece) {
    const Sum sum = sum_of(p, Gradient::dq, block.number(p) * (BLOCK_M / 64) + slab, piece);
    float4 values[PIECE / 8];
    UNROLL for (int j = 0; 8 * j < sum.columns; ++j) values[j] = __ldcs(sum.values + 128 * j + threadIdx.x % 128);
    store_piece(rows, piece * PIECE, sum.columns, [&](int j) { return values[j]; });
  }
}
