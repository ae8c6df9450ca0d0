// The first thread blocks do this, each with `warps` warps, of which the caller is number `warp`.
DEVICE void fill_spare_output(const Params& p, int warp, int warps) {
  if (blockIdx.x >= MOST_FILLING_BLOCKS) return;
  const SpareRows<Side::queries> spare(p, blockIdx.x * warps + warp, min(gridDim.x, MOST_FILLING_BLOCKS) * warps);
  spare.for_each([&](int row) {
    spare.fill_row<V_DIM>(p.out + row * p.out_row, p.out_head, p.heads);
    _Pragma("unroll 1") for (int head = lane(); p.lse && head < p.heads; head += 32)
      p.lse[i64(head) * p.q_rows + row] = spare.has_faults ? NOT_A_NUMBER : -INF;
  });
}
