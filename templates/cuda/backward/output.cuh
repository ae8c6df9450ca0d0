// ---- Output ---------------------------------------------------------------------------------------------------------
// Rows of one head of a gradient, from some row on.
struct Rows {
  unsigned short* first;
  i64 stride;
  int count;  // that are left of the sequence, its padding included
  float factor;
};

// Sums are kept without the scale and without dropout's gain.
DEVICE float gain_of(const Params& p) { return DROPOUT ? Dropout::gain(p.dropout) : 1.f; }

DEVICE Rows dq_rows(const Params& p, const Sequence& sequence, int batch, int head, int row) {
  return {p.dq + batch * p.dq_batch + head * p.dq_head + (sequence.q_start + row) * p.dq_row, p.dq_row,
          (PACKED ? sequence.queries : p.seq) - row, p.scale * gain_of(p)};
}
DEVICE Rows dk_rows(const Params& p, const Sequence& sequence, int batch, int kv_head, int row) {
  return {p.dk + batch * p.dk_batch + kv_head * p.dk_head + (sequence.kv_start + row) * p.dk_row, p.dk_row,
          (PACKED ? sequence.keys : p.kv_seq) - row, p.scale * gain_of(p)};
}
DEVICE Rows dv_rows(const Params& p, const Sequence& sequence, int batch, int kv_head, int row) {
  return {p.dv + batch * p.dv_batch + kv_head * p.dv_head + (sequence.kv_start + row) * p.dv_row, p.dv_row,
          (PACKED ? sequence.keys : p.kv_seq) - row, gain_of(p)};
}

// Transposes a 4 x 4 matrix of words, of which each of a row's four threads holds a row.
DEVICE void transpose_in_quad(u32 (&words)[4]) {
  UNROLL for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = lane() & bit;
    UNROLL for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const u32 received = __shfl_xor_sync(ALL_LANES, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? received : words[low];
      words[low + bit] = upper ? words[low + bit] : received;
    }
  }
}

// An accumulator's elements 4j, ..., 4j + 3, as they lie together in a sum.
DEVICE float4 four_of(const float* values, int j) {
  return {values[4 * j], values[4 * j + 1], values[4 * j + 2], values[4 * j + 3]};
}
DEVICE void add_four(float* values, int j, float4 x) {
  values[4 * j] += x.x;
  values[4 * j + 1] += x.y;
  values[4 * j + 2] += x.z;
  values[4 * j + 3] += x.w;
}

// A warpgroup's share of a sum, of whose PIECE columns `columns` exist.
DEVICE void store_share(float4* sums, int columns, const float* values) {
  UNROLL for (int j = 0; j < PIECE / 8; ++j)
    if (8 * j < columns) sums[128 * j + threadIdx.x % 128] = four_of(values, j);
}
DEVICE void add_share(float4* sums, int columns, const float* values) {
  UNROLL for (int j = 0; j < PIECE / 8; ++j)
    if (8 * j < columns) add_atomically(sums + 128 * j + threadIdx.x % 128, four_of(values, j));
}

// Rounds a warpgroup's piece, of which `columns` exist, and stores it from `first_column` on, 16 bytes a thread.
template <int WIDTH = PIECE>
DEVICE void store_piece(const Rows& rows, int first_column, int columns, const float* values) {
  const int row = threadIdx.x / 32 % 4 * 16 + slab_row(0), own_column = lane() % 4 * 8;
  unsigned short* to = rows.first + row * rows.stride + first_column + own_column;
  UNROLL for (int column = 0; column < WIDTH; column += 32) {
    if (column >= columns) continue;
    u32 words[2][4] = {};
    UNROLL for (int j = 0; j < 4; ++j) {
      if (column + 8 * j >= min(WIDTH, columns)) continue;
      const float4 x = four_of(values, column / 8 + j);
      words[0][j] = pack(x.x * rows.factor, x.y * rows.factor);
      words[1][j] = pack(x.z * rows.factor, x.w * rows.factor);
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      transpose_in_quad(words[r]);
      if (row + 8 * r < rows.count && column + own_column < columns)
        *reinterpret_cast<uint4*>(to + 8 * r * rows.stride + column) = {words[r][0], words[r][1], words[r][2], words[r][3]};
    }
  }
}

// Piece number `i` of a block's dQ.
DEVICE void store_dq(const Params& p, const Sequence& sequence, int batch, int head, int block, int i, int columns, const float* values) {
  const Rows rows = dq_rows(p, sequence, batch, head, block * BLOCK_M + i / K_PIECES * 64);
  store_piece(rows, i % K_PIECES * PIECE, columns, values);
}
