// ---- Aligning a bias ------------------------------------------------------------------------------------------------
// The copy engine takes only contiguous rows that start at multiples of 16 bytes. Any other bias is first copied into
// such rows.
struct BiasCopy {
  const MaskElement* from;
  uint4* to;
  i64 batch_stride, head_stride, row_stride, key_stride;
  u32 batches, heads, rows, keys;
  u32 chunks;  // of 16 bytes, from one row of the copy to the next
};

// A thread writes one chunk.
extern "C" __global__ void __launch_bounds__(256) align_bias(const __grid_constant__ BiasCopy copy) {
  constexpr int KEYS = 16 / sizeof(MaskElement);
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 first_key = index % copy.chunks * KEYS;
  const u32 row = index / copy.chunks % copy.rows;
  const u32 slice = index / copy.chunks / copy.rows;
  const u32 batch = slice / copy.heads, head = slice % copy.heads;
  await_previous_kernel();
  if (batch >= copy.batches || first_key >= copy.keys) return;

  const MaskElement* from = copy.from + batch * copy.batch_stride + head * copy.head_stride + row * copy.row_stride;
  struct __align__(16) { MaskElement at[KEYS]; } values;
  UNROLL for (int i = 0; i < KEYS; ++i) values.at[i] = __ldg(from + min(first_key + i, copy.keys - 1) * copy.key_stride);
  copy.to[index] = reinterpret_cast<const uint4&>(values);
}
