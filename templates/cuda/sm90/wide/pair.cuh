// ---- Pairs of thread blocks -----------------------------------------------------------------------------------------
// A thread block holds 64 rows, too few to pay for reading K and V from L2. So a tile of 128 rows is taken by a cluster
// of two, which lie along y and take the same tiles. Each loads half of every block, for both.
constexpr bool PAIRED = BLOCK_M == 128;

DEVICE int rank_in_pair() { return PAIRED ? blockIdx.y : 0; }

// In a cluster, an address in shared memory has the thread block's rank in its high bits.
DEVICE Descriptor descriptor_of(const void* matrix, u32 chunk_bytes = 16) {
  return {u32(uniform(shared_address(matrix) % (1 << 18) / 16 + (chunk_bytes / 16 << 16)))};
}

// Where a tile's rows from `row` on lie in a map by queries. `rows` is the query, and the batch or the sliding axis.
DEVICE Place place_of_rows(const Params& p, const Tile& tile, int row, int2 rows) {
  return PACK_HEADS ? Place{tile.head_in_group(p, row), rows.x, tile.kv_head, rows.y} : Place{0, rows.x, tile.pack, rows.y};
}

// Where this thread block's rows lie in the map of Q. One that has none takes its partner's: see `clipped`.
DEVICE Place place_of_q(const Params& p, const Tile& tile) {
  const int row = tile.query(p, 64 * rank_in_pair()) < tile.sequence.queries ? 64 * rank_in_pair() : 0;
  const int query = tile.query(p, row), start = tile.sequence.q_start + query;
  const int2 rows = PAGED ? clipped(start, tile.sequence.queries - query, max(64 >> pack_shift(p), 1))
                          : int2{start, PACKED ? 0 : tile.batch};
  return place_of_rows(p, tile, row, rows);
}

DEVICE void meet_partner() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A buffer is free when the warps of both have released it.
DEVICE void release_in_both(Slot& slot) {
  if (!PAIRED) return slot.release();
  if (lane() >= 2) return;
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
               ::"r"(slot.free.at()), "r"(lane()) : "memory");
}

// Both must get the same work items, so the first takes them from the queue and hands each to the second.
class PairsQueue {
  Slot slot;  // `full` is the second thread block's, and `free` the first's
  u32 item, phase;

  static DEVICE u32 in_partner(const void* own) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank_in_pair() ^ 1));
    return address;
  }

 public:
  DEVICE void init() {
    slot.init(1);
    phase = 0;
  }

  // For one thread of each thread block.
  DEVICE u32 take(u32* counter) {
    if (!PAIRED) return atomicAdd(counter, 1);
    u32 taken;
    if (rank_in_pair() == 0) {
      taken = atomicAdd(counter, 1);
      slot.claim(phase);
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                   ::"r"(in_partner(&item)), "r"(taken), "r"(in_partner(&slot.full)) : "memory");
    } else {
      slot.full.arrive_and_expect(sizeof(item));
      slot.full.wait(phase);
      taken = item;
      asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(in_partner(&slot.free)) : "memory");
    }
    phase ^= 1;
    return taken;
  }
};

DEVICE void multicast_box(void* to, const TensorMap& map, int column, Place at, Barrier& full, bool read_once) {
  constexpr unsigned short BOTH = 3;
  if (read_once) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
                 " [%0], [%1, { %3, %4, %5, %6, %7 }], [%2], %8, policy; }"
                 ::"r"(shared_address(to)), "l"(&map), "r"(full.at()),
                   "r"(column), "r"(at.y), "r"(at.z), "r"(at.u), "r"(at.v), "h"(BOTH) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, { %3, %4, %5, %6, %7 }], [%2], %8;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(full.at()),
                   "r"(column), "r"(at.y), "r"(at.z), "r"(at.u), "r"(at.v), "h"(BOTH) : "memory");
  }
}
