// ---- Tensor cores ---------------------------------------------------------------------------------------------------
// Names a matrix in shared memory with swizzled rows of 128 bytes. Only the low half of its 64 bits ever changes.
struct Descriptor {
  u32 low;
  // `chunk_bytes` apart lie the matrix's further columns; only V's are found that way.
  static DEVICE Descriptor of(const void* matrix, u32 chunk_bytes = 16) {
    return {u32(uniform(shared_address(matrix) / 16 + (chunk_bytes / 16 << 16)))};
  }
  DEVICE Descriptor at(u32 index, u32 stride_bytes) const { return {low + index * (stride_bytes / 16)}; }
  DEVICE operator u64() const {
    constexpr u32 SWIZZLE_128 = 1u << 30, EIGHT_ROWS = 1024;
    u64 whole;
    asm("mov.b64 %0, { %1, %2 };" : "=l"(whole) : "r"(low), "n"(SWIZZLE_128 | EIGHT_ROWS / 16));
    return whole;
  }
};

DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving an accumulator's uses across a fence or a wait.
template <int N>
DEVICE void pin(float (&d)[N]) { UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory"); }
template <int N>
DEVICE void pin(int (&d)[N]) { UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(d[i])::"memory"); }
// The same for an accumulator whose values are not needed.
template <int N>
DEVICE void discard(float (&d)[N]) { UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "=f"(d[i])::"memory"); }
template <int N>
DEVICE void discard(int (&d)[N]) { UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "=r"(d[i])::"memory"); }
