constexpr float ZERO = 0, ONE = 1, TWO_BY_ROOT_PI = 1.1283791670955126f;

// torch's operations. None has a slow path in a subroutine, whose call would make ptxas serialise the matmuls.
template <class T> DEVICE T where(bool condition, T x, T y) { return condition ? x : y; }
template <class T> DEVICE T maximum(T x, T y) { return max(x, y); }
template <class T> DEVICE T minimum(T x, T y) { return min(x, y); }
template <class T> DEVICE T abs(T x) { return x < 0 ? -x : x; }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE float sign(float x) { return (x > 0) - (x < 0); }
DEVICE float share(float lead) { return lead > 0 ? 1.f : lead == 0 ? 0.5f : 0.f; }  // of a maximum's gradient
DEVICE float floor(float x) { return floorf(x); }
DEVICE float ceil(float x) { return ceilf(x); }
DEVICE float exp(float x) { return fast_exp2(LOG2_E * x); }
DEVICE float exp2(float x) { return fast_exp2(x); }
DEVICE float log(float x) { return logf(x); }
DEVICE float log2(float x) { return log2f(x); }
DEVICE float tanh(float x) { return fast_tanh(x); }
DEVICE float erf(float x) { return erff(x); }
DEVICE float fast_divide(float x, float y) { return x * __fdividef(1.f, y); }
DEVICE float sigmoid(float x) { return fast_divide(1.f, 1.f + exp(-x)); }

// For x up to 2^31. A divisor is seldom new for each score, and what depends on it alone leaves the loop.
DEVICE u32 quotient(u32 x, u32 y) {
  const u32 low = __umulhi(x, ~0u / y);  // short by at most 1
  return low + (x - low * y >= y);
}
DEVICE u64 quotient(u64 x, u64 y) {
  if ((x | y) >> 31 == 0) return quotient(u32(x), u32(y));
  u64 result = 0;
  _Pragma("unroll 1") for (int bit = 63; bit >= 0; --bit) {
    if (x >> bit < y) continue;
    x -= y << bit;
    result |= 1ull << bit;
  }
  return result;
}
DEVICE u32 negated_if(bool condition, int x) { return condition ? 0 - u32(x) : x; }
DEVICE u64 negated_if(bool condition, i64 x) { return condition ? 0 - u64(x) : x; }

template <class T> DEVICE T trunc_divide(T x, T y) {
  return negated_if((x ^ y) < 0, T(quotient(negated_if(x < 0, x), negated_if(y < 0, y))));
}
// For a positive y, a negative x gives ~(~x / y). For a negative y, floor(x / y) = ~floor((x - 1) / -y).
template <class T> DEVICE T floor_divide(T x, T y) {
  const T shift = y < 0, flip = x < shift ? -1 : 0;
  return quotient((negated_if(false, x) - shift) ^ flip, negated_if(y < 0, y)) ^ flip ^ -shift;
}

// One step of Newton's method makes whole results exact, as a following `floor` needs them to be.
DEVICE float refined(float guess, float residue, float derivative) {
  const float better = guess + fast_divide(residue, derivative);
  return isnan(better) ? guess : better;
}
DEVICE float divide(float x, float y) {
  const float guess = fast_divide(x, y);
  return refined(guess, fmaf(-guess, y, x), y);
}
DEVICE float sqrt(float x) {
  float guess;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(guess) : "f"(x));
  return refined(guess, fmaf(-guess, guess, x), 2 * guess);
}

// The hardware's sine is accurate from -pi to pi. Two floats add up to 2 pi here.
DEVICE float within_a_turn(float x) {
  const float turns = rintf(x * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, x));
}
DEVICE float sin(float x) { return __sinf(within_a_turn(x)); }
DEVICE float cos(float x) { return __cosf(within_a_turn(x)); }

// A negative index counts from the end. Hidden scores are computed too, so any other index is kept within its axis.
DEVICE int position(int index, int size) { return min(min(u32(index), u32(index) + size), u32(size - 1)); }

template <class T, class Offset> DEVICE T load(const void* tensor, Offset at) { return __ldg(static_cast<const T*>(tensor) + at); }
template <class Offset> DEVICE bool load_bool(const void* tensor, Offset at) { return load<unsigned char>(tensor, at); }
template <class Offset> DEVICE int load_int32(const void* tensor, Offset at) { return load<int>(tensor, at); }
template <class Offset> DEVICE i64 load_int64(const void* tensor, Offset at) { return load<i64>(tensor, at); }
template <class Offset> DEVICE float load_float32(const void* tensor, Offset at) { return load<float>(tensor, at); }
template <class Offset> DEVICE float load_bfloat16(const void* tensor, Offset at) {
  return __uint_as_float(u32(load<unsigned short>(tensor, at)) << 16);
}
template <class Offset> DEVICE float load_float16(const void* tensor, Offset at) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(load<unsigned short>(tensor, at)));
  return wide;
}
