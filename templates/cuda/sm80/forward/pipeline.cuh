// ---- K/V pipeline ---------------------------------------------------------------------------------------------------
// Walks down the rows of K or V, a block at a time. Rows beyond the sequence may hold NaN, so they become zeros, as
// do the blocks beyond the tile's last. That costs no global read and keeps branches out of the main loop.
// CUT: the last part of a split V has fewer than COLUMNS columns.
template <int COLUMNS, bool CUT = false>
struct Reader : Copy<BLOCK_N, COLUMNS> {
  KeyRows rows;
  i64 stride;
  int columns;

  DEVICE Reader(const Params& p, const Tile& tile, const unsigned short* head, i64 stride, int columns)
      : rows(p, tile, head + this->column(), this->row(), stride), stride(stride), columns(columns) {}

  DEVICE void read_block(SharedTile<BLOCK_N, COLUMNS> to) {
    rows.enter_block(stride);
    auto exists = [&](int down, int right) {
      return this->row() < rows.rows_left - down && (!CUT || this->column() < columns - right);
    };
    this->start(to, [&](int down) { return rows.next + down * stride; }, exists);
    rows.leave_block(stride);
  }
};

// K and V pass through the ring in the order of their use. Counted from the current block, load 0 is its K, load 1
// its V, load 2 the next K, and so on. Load n may start once a barrier has followed the matmul of load n - BUFFERS.
//
//     buffers      started before the first matmul      started later in the block      barriers a block
//     1            0                                    1                               4
//     2            1                                    2                               2
//     3            2      (without PREFETCH: none)      3     (2 and 3)                 2
//     B = 4, 6, 8  B - 2 and B - 1              (none)  none  (B - 2 and B - 1)         1
//
// "Later" is before the softmax with PREFETCH, and after it without. Registers count as a second buffer.
class Pipeline {
  static constexpr bool ONE_BARRIER = BUFFERS >= 4, IN_PLACE = BUFFERS == 1 && ASYNC_COPY;
  // Loads [0, AHEAD) were started in earlier blocks, [AHEAD, LATE) start first, and [LATE, AHEAD + 2) later.
  static constexpr int AHEAD = ONE_BARRIER ? BUFFERS - 2 : IN_PLACE ? 0 : larger(BUFFERS - 1, 1);
  static constexpr int LATE = AHEAD + (BUFFERS <= 2 ? 1 : !PREFETCH ? 0 : ONE_BARRIER ? 2 : 1);
  // A load through registers is stored just before the next barrier, so [STORED, AHEAD) are still held.
  static constexpr int STORED = (ONE_BARRIER ? AHEAD : LATE) - 2;

  Reader<DIM> k;
  Reader<V_TILE, V_SPLITS * V_TILE != V_DIM> v;
  u32 current = 0;  // where load 0 goes

 public:
  // At least so many groups of copies are committed between the start of a block and the end of its first matmul.
  static constexpr int GROUPS_BEFORE_SCORES = ASYNC_COPY && PREFETCH ? 2 : 0;

  DEVICE Pipeline(const Params& p, const Tile& tile)
      : k(p, tile, p.k + tile.batch * p.k_batch + tile.kv_head * p.k_head, p.k_row, DIM),
        v(p, tile, p.v + tile.batch * p.v_batch + tile.kv_head * p.v_head + tile.first_column, p.v_row,
          V_DIM - tile.first_column) {
    UNROLL for (int load = 0; load < AHEAD; ++load) {
      start(load, load + 1);
      if (load < STORED) store(load, load + 1);
    }
  }

  // Waits for this thread's copies from before the pipeline was made.
  DEVICE void await_earlier_copies() const { await_copies<AHEAD>(); }

  // Returns this block's K once it has arrived, and fills the buffers that the previous block has left.
  DEVICE KTile acquire_k() {
    if (BUFFERS == 1) __syncthreads();  // all warps are done with V
    if (IN_PLACE) start(0, 1);
    store(STORED, AHEAD);
    if (ASYNC_COPY) await_copies<larger(AHEAD - (ONE_BARRIER ? 2 : 1), 0)>();
    __syncthreads();
    if (!IN_PLACE) start(AHEAD, LATE);
    return {buffer(0)};
  }

  // Starts the later loads. In a short ring they take K's place, and the barrier that allows it also awaits V.
  DEVICE void release_k() {
    if (BUFFERS == 1) __syncthreads();  // all warps are done with K
    if (!ONE_BARRIER && !IN_PLACE) {
      store(AHEAD, LATE);
      if (ASYNC_COPY) await_copies<larger(LATE - 2, 0)>();
      __syncthreads();
    }
    start(LATE, AHEAD + 2);
  }

  DEVICE VTile acquire_v() {
    if (IN_PLACE) await_copies<0>(), __syncthreads();
    return {buffer(1)};
  }

  DEVICE void next_block() { current = buffer(2); }

  // After this, shared memory is free.
  DEVICE void drain() const { await_copies<0>(), __syncthreads(); }

 private:
  DEVICE u32 buffer(int load) const {
    const u32 distance = (load / 2 * (K_BUFFER + V_BUFFER) + load % 2 * K_BUFFER) % RING_BYTES, at = current + distance;
    return BUFFERS <= 2 ? distance : distance && at >= RING_BYTES ? at - RING_BYTES : at;
  }

  DEVICE void start(int first, int end) {
    UNROLL for (int load = first; load < end; ++load) {
      if (load % 2) v.read_block({buffer(load)});
      else k.read_block({buffer(load)});
      if (ASYNC_COPY) commit_copies();
    }
  }

  DEVICE void store(int first, int end) const {
    if constexpr (!ASYNC_COPY) {
      UNROLL for (int load = first; load < end; ++load) {
        if (load % 2) v.store({buffer(load)});
        else k.store({buffer(load)});
      }
    }
  }
};
