// ---- A head start ---------------------------------------------------------------------------------------------------
// Memory would be idle for the microseconds in which the scheduler finds the first tile. So other warps fetch into L2
// some rows that one thread block or another will need. They need not wait for the previous kernel: they read past L1,
// and a stale length or page number only wastes a fetch.
constexpr int HEAD_START = PAIRED ? 0 : 2;  // blocks of keys for each thread block. Pairs wait for the tensor cores

// The blocks lie evenly over the requests, and over the keys of each.
DEVICE void prefetch_keys(const Params& p, int thread) {
  if (WINDOW || thread >= 64 * HEAD_START) return;
  const int block = blockIdx.x * HEAD_START + thread / 64, blocks = gridDim.x * HEAD_START;
  const float place = __fdividef((block + .5f) * p.batch, blocks);
  const int batch = min(int(place), p.batch - 1);
  const int keys = clamp(__ldcg(p.kv_lengths + batch), 0, p.kv_seq);
  const u32 key = int((place - batch) * keys) / 64 * 64 + thread % 64;
  if (key >= keys) return;
  const u32 page = __ldcg(p.page_table + i64(batch) * p.page_table_stride + key / p.page_size);
  if (page >= p.pages) return;
  const void* row = p.k + page * p.k_batch + key % p.page_size * p.k_row;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "n"(2 * DIM) : "memory");
}
