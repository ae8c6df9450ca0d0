// ---- Copy engine and barriers ---------------------------------------------------------------------------------------
struct __align__(64) TensorMap {
  u64 opaque[16];
  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

struct Barrier {
  u64 state;
  DEVICE u32 at() const { return shared_address(this); }
  DEVICE void init(u32 arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at()), "r"(arrivals)); }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at()) : "memory"); }
  // A box counts in full, also where it is out of bounds and filled with zeros.
  DEVICE void arrive_and_expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at()), "r"(bytes) : "memory");
  }
  DEVICE bool passed(u32 parity) const {
    u32 done;
    asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
                 : "=r"(done) : "r"(at()), "r"(parity) : "memory");
    return done;
  }
  DEVICE void wait(u32 parity) const {
    asm volatile("{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra RETRY; }"
                 ::"r"(at()), "r"(parity) : "memory");
  }
};

// Guards one buffer between the producer, who fills it, and the consumer warps, who each release it.
struct Slot {
  Barrier full, free;
  DEVICE void release() { if (lane() == 0) free.arrive(); }
};

// A place in a ring of SLOTS buffers. Two cursors with STEP 2 take turns in one ring.
template <int SLOTS, int STEP = 1>
struct Cursor {
  u32 index = 0, phase = 0;
  DEVICE void advance() {
    const bool wraps = index + STEP >= SLOTS;
    index = !wraps ? index + STEP : STEP == 1 ? 0 : index + STEP - SLOTS, phase ^= wraps;
  }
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

// With PING_PONG the warpgroups issue their matmuls in a fixed rotation, so that one's softmax meets another's matmuls.
DEVICE void await_turn(int group) {
  if (PING_PONG) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
}
DEVICE void pass_turn(int group) {
  if (PING_PONG) asm volatile("bar.arrive %0, 256;" ::"r"(group == GROUPS - 1 ? 1 : 2 + group) : "memory");
}
