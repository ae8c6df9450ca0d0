// ---- Online softmax -------------------------------------------------------------------------------------------------
// For each row of a slab, over the blocks seen so far:
//     weight = 2^((s - MAGIC - top) * unit),   sum = Σ weight,   o = Σ weight * v.
// The result o / sum is the same for any `top` that keeps the weights in range, so it need not be the exact maximum:
//     always      moves it to the maximum in every block;
//     lazy        moves it when some score exceeds it by 2^8, which one integer maximum of three per two scores tells;
//     optimistic  takes no maximum at all, and does the block again when its weights came out too large.
// Without SUMS, V ends in a column of ones and one of zeros, and a row of `o` in two elements that add up to its sum.
// The tensor cores truncate, so over very many keys the first would fall short. Therefore, whenever `top` moves, and at
// least every 128 blocks, the first is added to the second and starts again from 0.
template <bool SUMS = true>
struct Softmax {
  float top[2] = {-INF, -INF}, sum[2] = {0, 0};

  // The first block's scores become its weights, rounded and packed as the next matmul's left operand.
  template <int N>
  DEVICE void start(float (&s)[N], const float (&unit)[2], u32 (&weights)[N / 2]) {
    float shrink[2];
    move_top(s, unit, shrink);
    if (INVARIANT && RESCALE == Rescale::optimistic) return add(s, unit, weights);  // sums as a further block's
    exponentiate(s, unit);
    pack_weights(s, weights);
  }

  // The same for a further block. The previous block's matmul may use `weights` and `o` until `await` returns. ptxas
  // lifts a wait to the top of its basic block, so only with LATE, which puts a branch before the wait, do the
  // exponentials run under that matmul.
  template <bool LATE = false, int N, int COLUMNS, class Await, class Mask = NoLateMask>
  DEVICE void update(float (&s)[N], const float (&unit)[2], u32 (&weights)[N / 2], float (&o)[COLUMNS], u32 block,
                     Await await, Mask mask = {}) {
    const bool must_move = !SUMS && block % 128 == 127;
    if constexpr (RESCALE == Rescale::optimistic) update_weights_first<LATE>(s, unit, weights, o, must_move, await, mask);
    else update_top_first<LATE>(s, unit, weights, o, must_move, await);
  }

  // `update` in two halves, for matmuls that are not asynchronous: no branch parts the weights from their matmul.
  template <int N, int COLUMNS>
  DEVICE void rescale(float (&s)[N], const float (&unit)[2], float (&o)[COLUMNS]) {
    if (RESCALE == Rescale::lazy && !__any_sync(ALL_LANES, reaches_limit(s))) return;
    float shrink[2];
    move_top(s, unit, shrink);
    UNROLL for (int i = 0; i < COLUMNS; ++i) o[i] *= shrink[row_of(i)];
  }
  template <int N>
  DEVICE void add(const float (&s)[N], const float (&unit)[2], u32 (&weights)[N / 2]) {
    float added[2];
    weigh(s, unit, weights, added);
    UNROLL for (int r = 0; r < 2; ++r) sum[r] += added[r];
  }

  // Until this is called, `sum` covers only the thread's own columns.
  DEVICE void finish() { UNROLL for (int r = 0; r < 2; ++r) sum[r] = row_sum(sum[r]); }
  template <int COLUMNS>
  DEVICE float total(const float (&o)[COLUMNS], int r) const {
    return SUMS ? sum[r] : o[COLUMNS - 4 + 2 * r] + o[COLUMNS - 3 + 2 * r];
  }

 private:
  static constexpr int ALWAYS = 0x80000000, NEVER = 0x7fffffff;
  static constexpr float HUGE_OFFSET = 4096.f;
  static constexpr float BOUND = 8192.f;  // optimistic: of a thread's weights in one block. It leaves fp16 a margin
  float offset[2] = {0, 0};         // (MAGIC + top) * unit
  int limit[2] = {ALWAYS, ALWAYS};  // lazy: the bits of the score at which `top` has to move
  bool offset_is_stale = true;      // optimistic: `offset` does not serve the next block

  template <bool LATE, int N, int COLUMNS, class Await>
  DEVICE void update_top_first(float (&s)[N], const float (&unit)[2], u32 (&weights)[N / 2], float (&o)[COLUMNS],
                               bool must_move, Await await) {
    float shrink[2];
    const bool moves = RESCALE == Rescale::always || __any_sync(ALL_LANES, must_move | reaches_limit(s));
    if (moves) move_top(s, unit, shrink);
    exponentiate(s, unit);
    if (LATE && moves) shrink_output(o, shrink, await);
    await();
    pack_weights(s, weights);
    if (!LATE && moves) shrink_output(o, shrink, await);
  }

  template <bool LATE, int N, int COLUMNS, class Await, class Mask>
  DEVICE void update_weights_first(float (&s)[N], const float (&unit)[2], u32 (&weights)[N / 2], float (&o)[COLUMNS],
                                   bool must_move, Await await, Mask mask) {
    u32 guess[N / 2];
    float added[2], shrink[2];
    if (mask.is_pending) weigh_by_runs(s, unit, guess, added, mask);
    else weigh(s, unit, guess, added);
    const bool moves = __any_sync(ALL_LANES, must_move | offset_is_stale | too_large(guess, added));
    if (moves) {
      if (INVARIANT) UNROLL for (int r = 0; r < 2; ++r) limit[r] = must_move_alone(r, added, unit) ? ALWAYS : NEVER;
      if (mask.is_pending) mask.apply(s, 0, N);
      move_top(s, unit, shrink);
      weigh(s, unit, guess, added);
    }
    if (SUMS) UNROLL for (int r = 0; r < 2; ++r) sum[r] += added[r];
    await();
    // A zero that ptxas cannot see through: given a plain copy, it shares the registers and serialises the matmuls.
    const u32 zero = LATE ? gridDim.z - 1 : 0;
    UNROLL for (int i = 0; i < N / 2; ++i) weights[i] = guess[i] | zero;
    if (moves) shrink_output(o, shrink, await);
  }

  // Optimistic: whether row r would do the block again if it were the warp's only one.
  DEVICE bool must_move_alone(int r, const float (&added)[2], const float (&unit)[2]) const {
    const bool is_stale = !(fabsf(top[r] * unit[r]) <= HUGE_OFFSET);  // also where `top` is -INF
    return (row_max(added[r]) > BOUND) | is_stale;
  }

  template <int COLUMNS, class Await>
  static DEVICE void shrink_output(float (&o)[COLUMNS], const float (&shrink)[2], Await await) {
    await();
    UNROLL for (int i = 0; i < COLUMNS; ++i) o[i] *= shrink[row_of(i)];
    if constexpr (!SUMS) {
      UNROLL for (int i = COLUMNS - 4; i < COLUMNS; i += 2) {
        o[i + 1] += o[i];
        o[i] -= o[i];  // given a plain 0, ptxas serialises the matmuls
      }
    }
  }

  DEVICE float weight(float s, const float (&unit)[2], int i) const {
    return fast_exp2(fmaf(s, unit[row_of(i)], -offset[row_of(i)]));
  }

  template <int N>
  DEVICE void exponentiate(float (&s)[N], const float (&unit)[2]) {
    UNROLL for (int i = 0; i < N; ++i) {
      s[i] = weight(s[i], unit, i);
      if (SUMS) sum[row_of(i)] += s[i];
    }
  }

  template <int N>
  static DEVICE void pack_weights(const float (&s)[N], u32 (&weights)[N / 2]) {
    UNROLL for (int i = 0; i < N / 2; ++i) weights[i] = pack(s[2 * i], s[2 * i + 1]);
  }

  // The greatest of row r's scores and its `top`, in two chains that do not wait for each other.
  template <int N>
  DEVICE float greatest(const float (&s)[N], int r) const {
    float even = USES_MAGIC ? s[2 * r] : fmaxf(top[r], s[2 * r]);
    float odd = s[2 * r + 1];
    UNROLL for (int i = 4 + 2 * r; i < N; i += 4) {
      even = fmaxf(even, s[i]);
      odd = fmaxf(odd, s[i + 1]);
    }
    const float most = row_max(fmaxf(even, odd));
    return USES_MAGIC ? fmaxf(top[r], most - MAGIC) : most;
  }

  // Moves `top` to the maximum. `shrink` is the factor by which that changes all earlier weights.
  template <int N>
  DEVICE void move_top(float (&s)[N], const float (&unit)[2], float (&shrink)[2]) {
    bool huge[2];
    offset_is_stale = false;
    UNROLL for (int r = 0; r < 2; ++r) {
      float next = greatest(s, r);
      if (INVARIANT && __float_as_int(next) < limit[r]) next = top[r];  // it must not move for another row's sake
      float finite = next == -INF ? 0.f : next;
      offset[r] = finite * unit[r];
      huge[r] = fabsf(offset[r]) > HUGE_OFFSET;
      if (USES_MAGIC) {  // with MAGIC in it, `offset` is rounded by up to 1/4, and `top` must follow it
        huge[r] |= (MAGIC * unit[r] > 0x1p22f) & (next != -INF);
        offset[r] += MAGIC * unit[r];
        const float rounded = __fdividef(fmaf(-MAGIC, unit[r], offset[r]), unit[r]);
        if (!huge[r] & (next != -INF)) next = finite = rounded;
      }
      shrink[r] = fast_exp2((top[r] - finite) * unit[r]);
      top[r] = next;
      sum[r] = INVARIANT ? __fmul_rn(sum[r], shrink[r]) : sum[r] * shrink[r];  // never fused with an addition
      // Floats order as their bits do only against a limit that is not negative.
      const float next_limit = (USES_MAGIC ? next + MAGIC : next) + __fdividef(8.f, unit[r]);
      limit[r] = next_limit >= 0 && !huge[r] ? __float_as_int(next_limit) : ALWAYS;
      offset_is_stale |= huge[r] || next == -INF;
    }
    // s * unit - offset keeps the rounding error of `offset`, which for huge scores would overflow the weights.
    if (__any_sync(ALL_LANES, huge[0] || huge[1])) {
      UNROLL for (int i = 0; i < N; ++i) {
        if (USES_MAGIC && huge[row_of(i)]) s[i] -= MAGIC;
        s[i] -= huge[row_of(i)] ? top[row_of(i)] : 0.f;
      }
      UNROLL for (int r = 0; r < 2; ++r) offset[r] = huge[r] ? 0.f : offset[r];
    }
  }

  template <int N>
  DEVICE bool reaches_limit(const float (&s)[N]) const {
    int most[2] = {ALWAYS, ALWAYS};
    UNROLL for (int i = 0; i < N; i += 2)
      most[row_of(i)] = __vimax3_s32(most[row_of(i)], __float_as_int(s[i]), __float_as_int(s[i + 1]));
    return most[0] >= limit[0] || most[1] >= limit[1];
  }

  template <int N>
  DEVICE void weigh(const float (&s)[N], const float (&unit)[2], u32 (&weights)[N / 2], float (&added)[2]) const {
    UNROLL for (int i = 0; i < N; i += 2) {
      const float low = weight(s[i], unit, i);
      const float high = weight(s[i + 1], unit, i + 1);
      added[row_of(i)] = i < 4 ? low + high : added[row_of(i)] + low + high;
      weights[i / 2] = pack(low, high);
    }
  }

  // The same for scores that `mask` has yet to hide.
  template <int N, class Mask>
  DEVICE void weigh_by_runs(float (&s)[N], const float (&unit)[2], u32 (&weights)[N / 2], float (&added)[2], Mask mask) const {
    added[0] = added[1] = 0;
    UNROLL for (int i = 0; i < N / 2; ++i) weights[i] = 0;
    UNROLL for (int first = 0; first < N; first += RUN_SCORES) {
      if (!mask.shows(first)) continue;
      asm volatile("");  // a real branch: predicated exponentials would still take their turns
      mask.apply(s, first, first + RUN_SCORES);
      UNROLL for (int i = first; i < first + RUN_SCORES; i += 2) {
        const float low = weight(s[i], unit, i);
        const float high = weight(s[i + 1], unit, i + 1);
        added[row_of(i)] += low + high;
        weights[i / 2] = pack(low, high);
      }
    }
  }

  // Also true for NaN.
  template <int N>
  static DEVICE bool too_large(const u32 (&weights)[N], const float (&added)[2]) {
    if (SUMS) return !(added[0] + added[1] <= BOUND);
    u32 most = pack(BOUND, BOUND);
    UNROLL for (int i = 0; i < N; i += 2) most = __vimax3_u16x2(most, weights[i], weights[i + 1]);
    return most != pack(BOUND, BOUND);
  }
};
