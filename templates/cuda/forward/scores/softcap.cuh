// score = softcap * tanh(score / softcap). The outer factor is left to the unit, or to the bias's step.
struct Softcap {
  float factor[2];

  DEVICE Softcap(const Params& p, const Scale& scale) {
    UNROLL for (int r = 0; r < 2; ++r) factor[r] = __fdividef(scale.factor[r], p.softcap);
  }

  template <int N>
  DEVICE void apply(float (&s)[N]) const {
    UNROLL for (int i = 0; i < N; ++i) s[i] = fast_tanh(s[i] * factor[row_of(i)]);
  }
};
