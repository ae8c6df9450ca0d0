// ---- Dropout --------------------------------------------------------------------------------------------------------
// The weight at (row, column) of a head is kept if
//     row_word(row) * group_word(column / 8) * place_word(column % 8)  >=  rate * 2^32      (mod 2^32),
// where the words are hashed odd numbers. A product of odd numbers is uniform if any one of them is, so a weight costs
// one multiplication in any register layout. tunekit/tuning/check/dropout.py is the same function in torch.
struct Dropout {
  u32 row_key, column_key;

  // Rows and columns count from the start of their sequence, whose number in a packed batch is `batch`.
  static DEVICE Dropout of(const i64* seed, int batch, int head) {
    const u32 stream = u32(batch) * 4099 + head;
    const u32 row_seed = mix(u32(seed[0]));
    const u32 column_seed = mix(u32(seed[1]) + row_seed);
    return {mix(row_seed + stream), mix(column_seed + stream)};
  }

  DEVICE u32 row_word(int row) const { return word(row_key + row); }
  DEVICE u32 group_word(int group) const { return word(column_key + 8 + group); }
  DEVICE u32 place_word(int place) const { return word(column_key + place); }
  DEVICE u32 column_word(int column) const { return group_word(column >> 3) * place_word(column & 7); }

  // The least product that keeps a weight, and the factor of the weights that are kept.
  static DEVICE u32 threshold(float rate) { return __float2uint_rz(rate * 0x1p32f); }
  static DEVICE float gain(float rate) { return rate < 1 ? __fdividef(1.f, 1 - rate) : 0.f; }

 private:
  // A permutation of the 31-bit numbers, so that no two rows of a head have the same word.
  static DEVICE u32 mix(u32 x) {
    constexpr u32 LOW_31 = 0x7fffffff;
    x &= LOW_31;
    x = (x ^ x >> 16) * 0x21f0aaad & LOW_31;
    x = (x ^ x >> 15) * 0x735a2d97 & LOW_31;
    return x ^ x >> 15;
  }
  static DEVICE u32 word(u32 x) { return 2 * mix(x) + 1; }
};
