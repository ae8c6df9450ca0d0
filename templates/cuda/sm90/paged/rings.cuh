// ---- Rings between warps ---------------------------------------------------------------------------------------------
// A ring of buffers for blocks of K or V, and one warp's place in it.
template <int SLOTS, int STRIDE>
struct Ring {
  char* buffers;
  Slot* slots;
  Cursor<SLOTS> cursor;

  DEVICE char* buffer() const { return buffers + cursor.index * STRIDE; }
  DEVICE Slot& slot() const { return slots[cursor.index]; }
  DEVICE Barrier& claim() const { return slot().claim(cursor.phase); }
  DEVICE void await() const { slot().full.wait(cursor.phase); }
  DEVICE void release() const {
    __syncwarp();
    slot().release();
  }
  DEVICE void advance() { cursor.advance(); }
};

// For the warps that load or widen: calls `work` on each of the thread block's tiles that has any keys.
template <int TILES, class Work>
DEVICE void for_each_loaded_tile(Tile (&tiles)[TILES], Slot* slots, Work work) {
  for (Cursor<TILES> cursor;; cursor.advance()) {
    slots[cursor.index].full.wait(cursor.phase);
    Tile& tile = tiles[cursor.index];
    if (uniform(tile.batch) == NO_MORE_TILES) return;
    if (uniform(!tile.blocks.empty())) work(tile);
    __syncwarp();
    slots[cursor.index].release();
  }
}
