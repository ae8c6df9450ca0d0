// ---- Panels through the copy engine ---------------------------------------------------------------------------------
// A warp that loads is bound by the latency of its own instructions. So all its lanes go the same way, with values that
// the compiler knows to be uniform, and one is elected to ask for the boxes.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred elected; elect.sync _|elected, 0xffffffff; selp.u32 %0, 1, 0, elected; }" : "=r"(elected));
  return elected;
}

DEVICE Place uniform(Place at, int from_lane = 0) {
  auto of_lane = [&](int x) { return __shfl_sync(ALL_LANES, x, from_lane); };
  return {of_lane(at.y), of_lane(at.z), of_lane(at.u), of_lane(at.v)};
}

// What one warp loads of each block: COUNT pieces of CHUNKS chunks, which lie STEP apart in the row and in the ring.
template <int COUNT_, int CHUNKS_, int STEP>
struct Pieces {
  static constexpr int COUNT = COUNT_, CHUNKS = CHUNKS_;
  int first_column;

  DEVICE int column(int piece) const { return first_column + piece * STEP * CHUNKS * 64; }
  template <class Buffers>
  static DEVICE void advance(Buffers& ring) { UNROLL for (int i = 0; i < STEP; ++i) ring.advance(); }
};

// Some rows of a piece. In a pair, the thread blocks take turns with its chunks.
template <int CHUNKS>
DEVICE void load_chunks(char* to, const TensorMap& map, int column, Place at, Barrier& full, int block, bool read_once) {
  if constexpr (PAIRED) {
    const int chunk = (block + rank_in_pair()) & 1;
    if (chunk < CHUNKS) multicast_box(to + chunk * CHUNK, map, column + 64 * chunk, at, full, read_once);
  } else {
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
      load_box(to + chunk * CHUNK, map, column + 64 * chunk, at, full, read_once);
  }
}

// Into L2.
DEVICE void prefetch_panel(const TensorMap& map, int column, Place at, int block) {
  UNROLL for (int i = 0; i < (PAIRED ? 1 : 2); ++i) {
    const int chunk = PAIRED ? (block + rank_in_pair()) & 1 : i;
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 "cp.async.bulk.prefetch.tensor.5d.L2.global.L2::cache_hint [%0, { %1, %2, %3, %4, %5 }], policy; }"
                 ::"l"(&map), "r"(column + 64 * chunk), "r"(at.y), "r"(at.z), "r"(at.u), "r"(at.v) : "memory");
  }
}
