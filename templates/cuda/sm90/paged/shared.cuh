// ---- Shared memory of a paged call ----------------------------------------------------------------------------------
// Rows beyond the request are zeros.
DEVICE Place place_of_q(const Params& p, const Tile& tile) {
  const int left = tile.sequence.queries - tile.first_query;
  return place_of_rows(p, tile, 0, clipped(tile.sequence.q_start + tile.first_query, left, BLOCK_M >> pack_shift(p)));
}

// An 8-bit cache arrives in rings of its own, from which it is widened into those that the matmuls read.
constexpr int K_ROW_BYTES = DIM * CACHE_ELEMENT, V_ROW_BYTES = V_TILE * CACHE_ELEMENT;
constexpr int K_NARROW = (K_ROW_BYTES + ROW - 1) / ROW * KV_CHUNK, V_NARROW = (V_ROW_BYTES + ROW - 1) / ROW * KV_CHUNK;
constexpr int NARROW_BYTES = NARROW_STAGES * (K_NARROW + V_NARROW);
constexpr int WIDENING_WARPS = KV_8BIT ? 4 : 0;

// The narrow buffers come first in shared memory, and then this.
struct PagedShared {
  Shared common;
  Slot slots[TILES + 2 * NARROW_STAGES];  // of `common.tiles`, then of the narrow rings
  Barrier loads_near_end;                 // of the latest tile
  Totals totals;                          // the scheduler's own, which is short of registers

  DEVICE Ring<STAGES, K_STRIDE> keys() { return {common.k(0), &common.k_slot(0)}; }
  DEVICE Ring<STAGES, V_STRIDE> values() { return {common.v(0), &common.v_slot(0)}; }
  DEVICE Ring<NARROW_STAGES, K_NARROW> narrow_keys() { return {narrow(), slots + TILES}; }
  DEVICE Ring<NARROW_STAGES, V_NARROW> narrow_values() {
    return {narrow() + NARROW_STAGES * K_NARROW, slots + TILES + NARROW_STAGES};
  }
  DEVICE u32 take_item(u32* counter) const { return atomicAdd(counter, 1); }

  DEVICE void init_barriers() {
    for (Slot& slot : common.q_slots) slot.init(4 * GROUPS);
    for (Slot& slot : common.kv_slots) {
      slot.full.init(KV_8BIT ? WIDENING_WARPS : 1);
      slot.free.init(4 * GROUPS);
    }
    loads_near_end.init(1);
    for (int i = 0; i < TILES; ++i) slots[i].init(2 + WIDENING_WARPS);
    for (int i = 0; i < 2 * NARROW_STAGES; ++i) slots[TILES + i].init(WIDENING_WARPS);
  }

 private:
  DEVICE char* narrow() { return reinterpret_cast<char*>(this) - NARROW_BYTES; }
};
static_assert(NARROW_BYTES + sizeof(PagedShared) == SHARED_BYTES, "the launcher's size does not match this layout");
