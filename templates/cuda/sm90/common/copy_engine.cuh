// ---- Copy engine (TMA) ----------------------------------------------------------------------------------------------
// In shared memory a matrix lies in chunks of ROW bytes a row, swizzled in pieces of 16 bytes.
constexpr int ROW = 128;

struct __align__(64) TensorMap {
  u64 opaque[16];
  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

// Every tensor map has five axes, the first of which is the columns.
struct Place { int y, z, u, v; };

// Data that is read again carries no hint at all: even `evict_normal` costs L2 more tag lookups.
DEVICE void load_box(void* to, const TensorMap& map, int column, Place at, Barrier& full, bool read_once) {
  if (read_once) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, { %3, %4, %5, %6, %7 }], [%2], policy; }"
                 ::"r"(shared_address(to)), "l"(&map), "r"(full.at()),
                   "r"(column), "r"(at.y), "r"(at.z), "r"(at.u), "r"(at.v) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, { %3, %4, %5, %6, %7 }], [%2];"
                 ::"r"(shared_address(to)), "l"(&map), "r"(full.at()),
                   "r"(column), "r"(at.y), "r"(at.z), "r"(at.u), "r"(at.v) : "memory");
  }
}
DEVICE void store_box(const TensorMap& map, int column, Place at, const void* from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, { %2, %3, %4, %5, %6 }], [%1];"
               "cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(shared_address(from)), "r"(column), "r"(at.y), "r"(at.z), "r"(at.u), "r"(at.v) : "memory");
}
DEVICE void await_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
// Makes this thread's writes to shared memory visible to the copy engine and the tensor cores.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A box that ends at the end of its map's row axis is clipped there. Ragged tensors' maps therefore have a row axis of
// just one box, and a second one to slide it along the tensor: rows of padding or of the next sequence, which may hold
// NaN, are never touched. Gives the two coordinates for the `rows` rows from `start`, of which `valid` exist.
// Such a map begins a box before its tensor. For a box that is wholly out of bounds the copy engine touches the map's
// first address, so every box must hold at least one element.
DEVICE int2 clipped(int start, int valid, int rows) { return {rows - min(valid, rows), start + min(valid, rows)}; }

// The maps from which blocks of ROWS rows of BYTES bytes are loaded. The copy engine is slow to fill columns beyond a
// head with zeros. So boxes end where the head ends, and a last, narrower chunk has a map of its own.
template <int ROWS, int BYTES, int ELEMENT>
struct MatrixMaps {
  const TensorMap &whole, &edge;

  DEVICE void prefetch() const {
    whole.prefetch();
    if (&edge != &whole) edge.prefetch();
  }

  // `bytes` is BYTES, or some whole chunks fewer.
  DEVICE void load(char* to, Place at, Barrier& full, bool read_once, int column = 0, int bytes = BYTES) const {
    full.arrive_and_expect(ROWS * bytes);
    UNROLL for (int byte = 0; byte < BYTES; byte += ROW) {
      const TensorMap& map = byte + ROW <= BYTES ? whole : edge;
      if (byte < bytes) load_box(to + byte * ROWS, map, column + byte / ELEMENT, at, full, read_once);
    }
  }
};
