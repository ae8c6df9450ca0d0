// ---- Tiles in shared memory -----------------------------------------------------------------------------------------
extern __shared__ __align__(128) char shared[];

// A row-major matrix of 16-byte chunks, with no padding. ldmatrix reads one chunk from each of eight rows. A row length
// that is a multiple of SPAN = 2, 4 or 8 chunks would put SPAN of them in the same banks, so each row permutes its
// chunks within runs of SPAN. An odd length needs no permutation.
template <int ROWS, int COLUMNS>
struct SharedTile {
  static constexpr int CHUNKS = COLUMNS / 8, BYTES = ROWS * CHUNKS * 16, SPAN = CHUNKS % 8 ? CHUNKS & -CHUNKS : 8;
  u32 start;

  // Where chunk `chunk + right` of row `row + down` lies. `row` and `chunk` are the thread's own. `down` and `right`
  // are constants, which cost at most one XOR and an immediate offset; adding `right % SPAN` must carry no bit.
  DEVICE u32 offset(u32 row, u32 chunk, u32 down = 0, u32 right = 0) const {
    const u32 own = opaque(16 * (row * CHUNKS + (chunk ^ (row + down % 8) / (8 / SPAN) % SPAN)));
    return opaque(start + (own ^ 16 * (right % SPAN))) + 16 * (down * CHUNKS + right / SPAN * SPAN);
  }
  DEVICE u32 address(u32 row, u32 chunk, u32 down, u32 right) const {
    return SharedTile{shared_address(shared) + start}.offset(row, chunk, down, right);
  }

  // A fragment is the 16 x 16 piece at (16 * i, 16 * j); the last of a row may be only 8 wide.
  static DEVICE constexpr bool is_narrow(int j) { return 2 * j + 1 == CHUNKS; }

  // As the left operand of a matmul.
  DEVICE void load_left(u32* to, int i, int j) const {
    if (is_narrow(j)) load_two_matrices(to, address(lane() % 16, 0, 16 * i, 2 * j));
    else load_matrices(to, address(lane() % 16, lane() / 16, 16 * i, 2 * j));
  }
  // As two right operands, of 8 columns each.
  DEVICE void load_right(u32* to, int i, int j) const {
    if (is_narrow(j)) load_two_transposed(to, address(lane() % 16, 0, 16 * i, 2 * j));
    else load_transposed(to, address(lane() % 16, lane() / 16, 16 * i, 2 * j));
  }
  // Its transpose, as two right operands.
  DEVICE void load_right_transposed(u32* to, int i, int j) const {
    if (is_narrow(j)) load_two_matrices(to, address(lane() % 16, 0, 16 * i, 2 * j));
    else load_matrices(to, address(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2, 16 * i, 2 * j));
  }
};

// One thread's part in copying a tile from global memory, by cp.async or through registers. The block covers
// PASS_ROWS rows by WIDTH chunks at a time, so that a thread's chunks lie at fixed distances from its first.
template <int ROWS, int COLUMNS>
struct Copy {
  using Target = SharedTile<ROWS, COLUMNS>;
  static constexpr int WIDTH = Target::SPAN >= 4 ? Target::SPAN : Target::CHUNKS;
  static constexpr int PASS_ROWS = THREADS / WIDTH, PASSES = (ROWS + PASS_ROWS - 1) / PASS_ROWS;

  static DEVICE int row() { return threadIdx.x / WIDTH; }
  static DEVICE int chunk() { return threadIdx.x % WIDTH; }
  static DEVICE int column() { return 8 * chunk(); }

  // `source(down)` points to column() of row() + down. `exists(down, right)` tells a chunk from one to be zeroed.
  template <class Source, class Exists>
  DEVICE void start(Target to, Source source, Exists exists) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int down = pass * PASS_ROWS;
      const uint4* from = reinterpret_cast<const uint4*>(source(down));
      UNROLL for (int right = 0; right < Target::CHUNKS; right += WIDTH) {
        const bool real = exists(down, 8 * right);
        if (ASYNC_COPY) copy_async(is_active(down), to.address(row(), chunk(), down, right), from + right, real);
        else held[pass][right / WIDTH] = is_active(down) && real ? __ldcg(from + right) : make_uint4(0, 0, 0, 0);
      }
    }
  }

  // Ends a copy through registers. Only now is the target written.
  DEVICE void store(Target to) const {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int down = pass * PASS_ROWS;
      if (!is_active(down)) continue;
      UNROLL for (int right = 0; right < Target::CHUNKS; right += WIDTH)
        *reinterpret_cast<uint4*>(shared + to.offset(row(), chunk(), down, right)) = held[pass][right / WIDTH];
    }
  }

 private:
  uint4 held[PASSES][Target::CHUNKS / WIDTH];

  static DEVICE bool is_active(int down) {
    const int rows = min(PASS_ROWS, ROWS - down);
    return rows * WIDTH == THREADS || row() < rows;
  }
};

using QTile = SharedTile<BLOCK_M, DIM>;
using KTile = SharedTile<BLOCK_N, DIM>;
using VTile = SharedTile<BLOCK_N, V_TILE>;
using OutTile = SharedTile<BLOCK_M, V_TILE>;

// First comes the ring of K and V buffers, then Q, then any bias. A Q that moves on to registers borrows the ring's last
// buffer, and the output leaves through memory that all of them have finished with.
DEVICE constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int BUFFERS = SHARE_KV ? STAGES : 2 * STAGES;
constexpr int K_BUFFER = SHARE_KV ? larger(KTile::BYTES, VTile::BYTES) : KTile::BYTES;
constexpr int V_BUFFER = SHARE_KV ? K_BUFFER : VTile::BYTES;
constexpr int RING_BYTES = STAGES * (SHARE_KV ? K_BUFFER : K_BUFFER + V_BUFFER);
constexpr int Q_START = RING_BYTES - (Q_IN_REGISTERS ? V_BUFFER : 0);
constexpr int BIAS_START = larger(RING_BYTES, Q_START + QTile::BYTES);
static_assert(SHARED_BYTES == larger(BIAS_START + BIAS_BYTES, OutTile::BYTES));
