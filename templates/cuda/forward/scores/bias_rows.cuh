// A slab's rows of one block of an additive mask, which the warp itself copies to shared memory with cp.async. That
// moves aligned chunks of 16 bytes. A row that starts within a chunk, as those of 49 or 197 keys do, takes one chunk
// more, and lies in shared memory as far into its first chunk. The four lanes that have a row of the scores copy it.
struct BiasRows {
  static constexpr int ELEMENT = sizeof(MaskElement), CHUNKS = BLOCK_N * ELEMENT / 16;
  static constexpr int PITCH = (BLOCK_N + 8) * ELEMENT, BYTES = 16 * PITCH;
  const MaskElement* source[2];

  DEVICE BiasRows(const Params& p, const Tile& tile, const ThreadRows& rows) {
    UNROLL for (int r = 0; r < 2; ++r) source[r] = mask_row(p, tile.batch, rows.head[r], MaskPlan{p}.row(rows.query[r]));
  }

  static DEVICE bool can_be_copied(const Params& p) { return p.mask_key == 1; }
  static DEVICE bool are_aligned(const Params& p) {
    return (reinterpret_cast<u64>(p.mask) | (p.mask_batch | p.mask_head | p.mask_row) * ELEMENT) % 16 == 0;
  }

  // The caller commits the copies and awaits them. What lies beyond a row's end is not read.
  DEVICE void start_copy(const Params& p, const char* buffer, int block) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int own_byte = lane() % 4 * 16;
      const char* from = reinterpret_cast<const char*>(source[r] + block * BLOCK_N) - shift(r) + own_byte;
      const u32 to = shared_address(buffer) + slab_row(r) * PITCH + own_byte;
      const int bytes_left = min(p.kv_seq - block * BLOCK_N, BLOCK_N) * ELEMENT + shift(r) - own_byte;
      UNROLL for (int chunk = 0; chunk <= CHUNKS; chunk += 4) {
        if (chunk + 4 > CHUNKS && chunk + lane() % 4 >= CHUNKS + (shift(r) > 0)) continue;
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
                     :: "r"(to + 16 * chunk), "l"(from + 16 * chunk), "r"(clamp(bytes_left - 16 * chunk, 0, 16)) : "memory");
      }
    }
  }

  // The thread's first element of its row r.
  DEVICE const MaskElement* copied(const char* buffer, int r) const {
    return reinterpret_cast<const MaskElement*>(buffer + slab_row(r) * PITCH + shift(r)) + lane_column();
  }

 private:
  DEVICE int shift(int r) const { return reinterpret_cast<u64>(source[r]) % 16; }
};
