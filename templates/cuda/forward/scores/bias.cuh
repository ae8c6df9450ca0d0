// A block of an additive mask in shared memory: whole swizzled chunks of 64 keys where that fits, or else rows with
// 8 spare columns. Either way, a warp reads its slab with no bank conflict.
struct StagedBias {
  static constexpr bool SWIZZLED = sizeof(MaskElement) == 2 && BLOCK_N % 64 == 0;
  static constexpr int CHUNK_KEYS = SWIZZLED ? 64 : BLOCK_N;
  static constexpr int PITCH = SWIZZLED ? 128 : (BLOCK_N + 8) * sizeof(MaskElement);
  static constexpr int CHUNK_BYTES = BLOCK_M * PITCH, BYTES = BLOCK_N / CHUNK_KEYS * CHUNK_BYTES;

  // The byte at which a row has this key.
  static DEVICE u32 offset(u32 row, u32 key) {
    const u32 byte = key % CHUNK_KEYS * sizeof(MaskElement);
    return key / CHUNK_KEYS * CHUNK_BYTES + row * PITCH + (SWIZZLED ? byte ^ row % 8 * 16 : byte);
  }
};

// score += mask. This step also multiplies the scale in: see NATURAL_UNITS.
struct Bias {
  float factor[2];
  BiasRows own_rows;

  DEVICE Bias(const Params& p, const Tile& tile, const ThreadRows& rows, const Scale& scale) : own_rows(p, tile, rows) {
    UNROLL for (int r = 0; r < 2; ++r) factor[r] = SOFTCAP ? p.softcap : scale.factor[r];
  }

  template <int N>
  DEVICE void add_zeros(float (&s)[N]) const {
    UNROLL for (int i = 0; i < N; ++i) s[i] *= factor[row_of(i)];
  }

  template <int N>
  DEVICE void add_staged(float (&s)[N], const char* staged, int slab) const {
    if constexpr (sizeof(MaskElement) == 2) {
      UNROLL for (int i = 0; i < N; i += 8) {
        const u32 offset = StagedBias::offset(slab + lane() % 16, column_of(i) + lane() / 16 * 8);
        add_matrices(s, i, shared_address(staged) + offset);
      }
    } else {
      UNROLL for (int i = 0; i < N; i += 2) {
        const u32 offset = StagedBias::offset(slab + slab_row(row_of(i)), column_of(i) + lane_column());
        add_pair(s, i, *reinterpret_cast<const float2*>(staged + offset));
      }
    }
  }

  template <int N>
  DEVICE void add_copied(const Params& p, float (&s)[N], const char* buffer) const {
    if (sizeof(MaskElement) == 2 && BiasRows::are_aligned(p)) {
      const u32 row_address = shared_address(buffer) + lane() % 16 * BiasRows::PITCH + lane() / 16 * 16;
      UNROLL for (int i = 0; i < N; i += 8) add_matrices(s, i, row_address + 2 * column_of(i));
    } else {
      UNROLL for (int i = 0; i < N; i += 2) {
        const MaskElement* pair = own_rows.copied(buffer, row_of(i)) + column_of(i);
        add_pair(s, i, {widen(pair[0]), widen(pair[1])});
      }
    }
  }

  // For any strides and alignment. `key` is that of s[0].
  template <int N>
  DEVICE void add_from_tensor(const Params& p, float (&s)[N], const Tile& tile, const ThreadRows& rows, int key) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const MaskElement* from = mask_row(p, tile.batch, rows.head[r], MaskPlan{p}.row(rows.query[r])) + key * p.mask_key;
      UNROLL for (int i = 2 * r; i < N; i += 4) {
        const MaskElement low = column_of(i) < p.kv_seq - key ? from[0] : 0;
        const MaskElement high = column_of(i + 1) < p.kv_seq - key ? from[p.mask_key] : 0;
        add_pair(s, i, {widen(low), widen(high)});
        from += 8 * p.mask_key;
      }
    }
  }

 private:
  // 16 keys of a 16-bit mask.
  template <int N>
  DEVICE void add_matrices(float (&s)[N], int i, u32 row_address) const {
    u32 pairs[4];
    load_matrices(pairs, row_address);
    UNROLL for (int pair = 0; pair < 4; ++pair) add_pair(s, i + 2 * pair, unpack(pairs[pair]));
  }

  template <int N>
  DEVICE void add_pair(float (&s)[N], int i, float2 pair) const {
    s[i] = fmaf(s[i], factor[row_of(i)], pair.x);
    s[i + 1] = fmaf(s[i + 1], factor[row_of(i)], pair.y);
  }
};
