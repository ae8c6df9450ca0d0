// ---- Handing a piece's result to another thread block ---------------------------------------------------------------
// A stretch's first piece may continue an earlier stretch's bundle. Its result then goes to the workspace, followed by a
// flag. Nothing clears the workspace beforehand, as that would take a launch: a raised flag is a 64-bit number that no
// other data is expected to hold, and the block that reads it lowers it again before the kernel ends.
constexpr u64 RAISED = 0xfff7a3c59e61d2b7;

DEVICE float* handed_row(const Params& p, int part, int member, int row) {
  return partial_row(p, part * p.bundle_packs + member, row);
}
DEVICE u64* flag_of(const Params& p, int part) { return reinterpret_cast<u64*>(handed_row(p, gridDim.x, 0, 0)) + part; }

// After a barrier behind the block's stores.
DEVICE void raise_flag(const Params& p, int part) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(flag_of(p, part)), "l"(RAISED) : "memory");
}

// For a whole warp, ahead of its loads.
DEVICE void await_flags(const Params& p, int first_part, int count) {
  _Pragma("unroll 1") for (int index = lane(); index < count; index += 32) {
    for (u64 seen = 0; seen != RAISED;)
      asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(seen) : "l"(flag_of(p, first_part + index)) : "memory");
  }
  __syncwarp();
}

// After a barrier behind all waits.
DEVICE void lower_flags(const Params& p, int first_part, int count) {
  _Pragma("unroll 1") for (int index = threadIdx.x; index < count; index += THREADS) *flag_of(p, first_part + index) = 0;
}
