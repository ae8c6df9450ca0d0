// ---- Barriers and rings ---------------------------------------------------------------------------------------------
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
  DEVICE void init(u32 consumer_warps) {
    full.init(1);
    free.init(consumer_warps);
  }
  // The producer waits until the buffer is free, and gets the barrier on which its load arrives.
  DEVICE Barrier& claim(u32 phase) {
    free.wait(phase ^ 1);
    return full;
  }
  DEVICE void release() { if (lane() == 0) free.arrive(); }
};

// A place in a ring of SLOTS buffers. Two cursors with STEP 2 take turns in one ring.
template <int SLOTS, int STEP = 1>
struct Cursor {
  u32 index = 0, phase = 0;
  DEVICE void advance() {
    const bool wraps = index + STEP >= SLOTS;
    index = !wraps ? index + STEP : STEP == 1 ? 0 : index + STEP - SLOTS;
    phase ^= wraps;
  }
};
