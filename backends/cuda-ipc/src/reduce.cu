// The kernels. The reductions go in rank order, and give the same bits as rankwise_backend::reduce.
// `just kernels` compiles this file to reduce.ptx, so that users need no CUDA toolkit. The tests' stand-in
// driver compiles it for the host. The block size, Vector, Sources, Copies and Op must match driver.rs.

#ifdef __CUDA__
#define KERNEL extern "C" __attribute__((global)) void
#define DEVICE static __attribute__((device, always_inline))
#define EACH_LANE(lane, lanes) _Pragma("unroll") for (int lane = 0; lane < lanes; lane++)
#define THREAD (__nvvm_read_ptx_sreg_ctaid_x() * 256ul + __nvvm_read_ptx_sreg_tid_x())
#define THREADS (__nvvm_read_ptx_sreg_nctaid_x() * 256ul)

DEVICE float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
#endif

using u32 = unsigned;
using u64 = unsigned long;
using Vector = u32 __attribute__((vector_size(16), may_alias));
enum f16 : unsigned short {};
enum bf16 : unsigned short {};
enum f8e4m3 : unsigned char {};
enum f8e5m2 : unsigned char {};
struct Sources { const Vector* at[8]; };
// SCALE multiplies its one source by a factor, which is the first step of a pre-multiplied sum.
enum Op { SUM, PROD, MIN, MAX, AVG, AND, OR, XOR, SCALE };

template <class To, class From> DEVICE To cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// widen converts a stored value to the type that it is accumulated in, and narrow converts it back.
// narrow turns every NaN into one canonical NaN.
template <class T> DEVICE T widen(T value) { return value; }
DEVICE float widen(f16 value) { return from_half(value); }
DEVICE float widen(bf16 value) { return cast<float>(u32(value) << 16); }
DEVICE float widen(f8e5m2 value) { return from_half(value << 8); }
// Shifted into the place of a half's bits, it is 256 times too small, since their biases differ by 8.
DEVICE float widen(f8e4m3 value) {
  return (value & 0x7f) == 0x7f ? cast<float>(0x7fc00000) : 256 * from_half((value & 0x80) << 8 | (value & 0x7f) << 7);
}

// Rounds to nearest, ties to even. A value beyond the range becomes the largest finite one.
template <int FRACTION_BITS, int BIAS, u32 LARGEST> DEVICE u32 to_eight_bits(float value) {
  constexpr int DROPPED = 23 - FRACTION_BITS;
  u32 size = cast<u32>(value) & 0x7fffffff;
  u32 normal = ((size + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED) - ((127 - BIAS) << FRACTION_BITS);
  // The last bit of this float is worth as much as the smallest subnormal, so adding it does the rounding.
  u32 rounder = (127 + 24 - BIAS - FRACTION_BITS) << 23;
  u32 subnormal = cast<u32>(cast<float>(size) + cast<float>(rounder)) - rounder;
  u32 bits = size < (128 - BIAS) << 23 ? subnormal : normal;
  return cast<u32>(value) >> 31 << 7 | (bits < LARGEST ? bits : LARGEST);
}

template <class T> DEVICE void narrow(T& to, T value) { to = value; }
DEVICE void narrow(float& to, float value) { to = value == value ? value : cast<float>(0x7fc00000); }
DEVICE void narrow(double& to, double value) { to = value == value ? value : cast<double>(0x7ff8ul << 48); }
DEVICE void narrow(f16& to, float value) { to = f16(value == value ? to_half(value) : 0x7e00); }
DEVICE void narrow(bf16& to, float value) {
  u32 bits = cast<u32>(value);
  to = bf16(value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0);
}
DEVICE void narrow(f8e4m3& to, float value) { to = f8e4m3(value == value ? to_eight_bits<3, 7, 0x7e>(value) : 0x7f); }
DEVICE void narrow(f8e5m2& to, float value) { to = f8e5m2(value == value ? to_eight_bits<2, 15, 0x7b>(value) : 0x7e); }

// Integer sums and products wrap around.
template <class T> DEVICE T combine(Op op, T a, T b) {
  return op == SUM ? T(u64(a) + u64(b)) : op == PROD ? T(u64(a) * u64(b)) : (a < b) == (op == MIN) ? a : b;
}

// A minimum that propagates NaN and puts -0 below +0. The two comparisons pick different operands only
// for zeros and NaNs, and OR-ing the bits of those gives -0 or a NaN.
template <class Bits, class T> DEVICE T least(T a, T b) {
  return cast<T>(cast<Bits>(a < b ? a : b) | cast<Bits>(b < a ? b : a));
}

template <class Bits, class T> DEVICE T combine_floats(Op op, T a, T b) {
  return op == SUM ? a + b : op == PROD ? a * b : op == MIN ? least<Bits>(a, b) : -least<Bits>(-a, -b);
}

DEVICE float combine(Op op, float a, float b) { return combine_floats<u32>(op, a, b); }
DEVICE double combine(Op op, double a, double b) { return combine_floats<u64>(op, a, b); }

// Only integers have the bitwise reductions, and only floats are scaled or averaged.
template <class T> DEVICE T combine_bits(Op op, T a, T b) { return op == AND ? a & b : op == OR ? a | b : a ^ b; }
DEVICE float combine_bits(Op, float a, float) { return a; }
DEVICE double combine_bits(Op, double a, double) { return a; }

template <class T> DEVICE T scale(T value, T) { return value; }
DEVICE float scale(float value, float factor) { return value * factor; }
DEVICE double scale(double value, double factor) { return value * factor; }

template <class T> DEVICE T average(T total, int) { return total; }
DEVICE float average(float total, int count) { return total / count; }
DEVICE double average(double total, int count) { return total / count; }

template <class T> DEVICE void reduce(T* to, u64 len, Sources sources, int count, Op op, u64 factor) {
  constexpr int LANES = sizeof(Vector) / sizeof(T);
  struct Lanes { T at[LANES]; };
  for (u64 index = THREAD; index * LANES < len; index += THREADS) {
    Sources from = sources;
    Lanes lanes = cast<Lanes>(from.at[0][index]);
    decltype(widen(*to)) totals[LANES];
    EACH_LANE(lane, LANES) totals[lane] = widen(lanes.at[lane]);
    for (int rank = 1; rank < count; rank++) {
      // The pointers are shifted down, because indexing by rank would move the array out of registers.
      EACH_LANE(place, 7) from.at[place] = from.at[place + 1];
      lanes = cast<Lanes>(from.at[0][index]);
#define FOLD(OP) EACH_LANE(lane, LANES) totals[lane] = combine(OP, totals[lane], widen(lanes.at[lane]))
      if (op == SUM || op == AVG) { FOLD(SUM); }
      else if (op == PROD) { FOLD(PROD); }
      else if (op == MIN) { FOLD(MIN); }
      else if (op == MAX) { FOLD(MAX); }
      else { EACH_LANE(lane, LANES) totals[lane] = combine_bits(op, totals[lane], widen(lanes.at[lane])); }
    }
    if (op == AVG) { EACH_LANE(lane, LANES) totals[lane] = average(totals[lane], count); }
    if (op == SCALE) { EACH_LANE(lane, LANES) totals[lane] = scale(totals[lane], widen(cast<T>(factor))); }
    EACH_LANE(lane, LANES) narrow(lanes.at[lane], totals[lane]);

    T* place = to + index * LANES;
    u64 left = len - index * LANES;
    if (u64(to) % sizeof(Vector) == 0 && left >= LANES) {
      *reinterpret_cast<Vector*>(place) = cast<Vector>(lanes);
    } else {
      EACH_LANE(lane, LANES) if (u64(lane) < left) place[lane] = lanes.at[lane];
    }
  }
}

#define REDUCE(name, T)                                                                 \
  KERNEL reduce_##name(T* to, u64 len, Sources sources, int count, Op op, u64 factor) { \
    reduce(to, len, sources, count, op, factor);                                        \
  }

REDUCE(i8, signed char)
REDUCE(u8, unsigned char)
REDUCE(i16, short)
REDUCE(u16, unsigned short)
REDUCE(i32, int)
REDUCE(u32, u32)
REDUCE(i64, long)
REDUCE(u64, u64)
REDUCE(f8e4m3, f8e4m3)
REDUCE(f8e5m2, f8e5m2)
REDUCE(f16, f16)
REDUCE(bf16, bf16)
REDUCE(f32, float)
REDUCE(f64, double)

struct Copy { char* to; const char* from; u64 bytes; };
struct Copies { Copy at[128]; };

DEVICE void copy_part(Copy copy, u64 thread, u64 threads) {
  u64 vectors = (u64(copy.to) | u64(copy.from)) % sizeof(Vector) ? 0 : copy.bytes / sizeof(Vector);
  for (u64 index = thread; index < vectors; index += threads) {
    reinterpret_cast<Vector*>(copy.to)[index] = reinterpret_cast<const Vector*>(copy.from)[index];
  }
  for (u64 index = vectors * sizeof(Vector) + thread; index < copy.bytes; index += threads) {
    copy.to[index] = copy.from[index];
  }
}

// Each block makes one copy.
KERNEL copy_all(Copies copies) { copy_part(copies.at[THREAD / 256], THREAD % 256, 256); }

// The whole grid makes one copy.
KERNEL copy_unless(Copy copy, const u64* is_cancelled) {
  if (!*is_cancelled) copy_part(copy, THREAD, THREADS);
}
