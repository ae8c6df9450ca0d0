// ---- Finish ---------------------------------------------------------------------------------------------------------
// Turns the unordered sums into dQ. A warpgroup takes a piece, as it did when it added to it.
extern "C" __global__ void __launch_bounds__(128) finish(const __grid_constant__ Params p) {
  await_previous_kernel();
  const QueryBlock block = QueryBlock::of(p);
  if (!block.exists() || block.shares(p) < 2) return;
  const Sum sum = dq_sum_of(p, block.number(p), blockIdx.y);
  float values[PIECE / 2] = {};
  UNROLL for (int j = 0; j < PIECE / 8; ++j)
    if (8 * j < sum.columns) add_four(values, j, __ldcs(sum.values + 128 * j + threadIdx.x));
  store_dq(p, block.sequence, block.batch, block.head, block.index, blockIdx.y, sum.columns, values);
}
