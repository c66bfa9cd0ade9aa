// The kernels of kernel.rs on a GPU. `just kernels` compiles this to kernels.ptx, so that users need no
// CUDA toolkit. It uses clang's built-ins in place of CUDA's headers.

#define KERNEL extern "C" __attribute__((global)) void
#define DEVICE static __attribute__((device))

using size = unsigned long;
constexpr int THREADS = 256;

#define ME __nvvm_read_ptx_sreg_tid_x()
#define EACH(at, len)                                                            \
  _Pragma("nounroll") for (size at = size(__nvvm_read_ptx_sreg_ctaid_x()) * THREADS + ME; at < len; \
                           at += size(__nvvm_read_ptx_sreg_nctaid_x()) * THREADS)

KERNEL blend(float* to, size len, float keep, float add, const float* from) {
  EACH(at, len) {
    if (add == 0) to[at] = keep == 0 ? 0 : keep * to[at];
    else to[at] = keep == 0 ? add * from[at] : keep * to[at] + add * from[at];
  }
}

KERNEL finite(float* to, size len) {
  EACH(at, len) if (!__builtin_isfinite(to[at])) to[at] = 0;
}

KERNEL narrow(unsigned short* to, size len, const float* from, unsigned is_bf16) {
  EACH(at, len) {
    const float value = from[at];
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    unsigned short half;
    // This rounds to nearest, with ties to even. Older GPUs have no instruction for bf16.
    if (is_bf16) half = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    to[at] = half;
  }
}

KERNEL widen(float* to, size len, const unsigned short* from, unsigned is_bf16, unsigned adds) {
  EACH(at, len) {
    float value = __builtin_bit_cast(float, unsigned(from[at]) << 16);
    if (!is_bf16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(from[at]));
    to[at] = adds ? to[at] + value : value;
  }
}

struct Product {
  size rows, inner, columns, left[2], right[2];
};

KERNEL multiply(float* to, size len, const float* left, const float* right, Product product) {
  EACH(at, len) {
    const float* row = left + at / product.columns * product.left[0];
    const float* column = right + at % product.columns * product.right[1];
    float sum = 0;
#pragma unroll 4
    for (size k = 0; k < product.inner; k++) sum += row[k * product.left[1]] * column[k * product.right[0]];
    to[at] = sum;
  }
}

// The sum is taken in a fixed order, so that all ranks get the same bits.
DEVICE __attribute__((noinline)) float dot(const float* a, const float* b, size len) {
  __attribute__((shared)) float sums[THREADS];
  float sum = 0;
  EACH(at, len) sum += a[at] * b[at];
  sums[ME] = sum;
#pragma nounroll
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (ME < half) sums[ME] += sums[ME + half];
  }
  __syncthreads();
  sum = sums[0];
  __syncthreads();
  return sum;
}

DEVICE float noise(unsigned index) {
  const unsigned mixed = (index + 1) * 0x9e3779b9u;
  return float((mixed ^ mixed >> 15) * 0x85ebca6bu >> 8) / (1 << 23) - 1;
}

// This runs as one block. Each thread handles the same columns of every row, so only dot synchronises.
KERNEL orthonormalize(float* to, size len, size row_len) {
  for (size start = 0; start + row_len <= len; start += row_len) {
    float* row = to + start;
#pragma nounroll
    for (int is_last = 0; is_last < 2; is_last++) {
      for (const float* other = to; other < row; other += row_len) {
        const float overlap = dot(row, other, row_len);
        EACH(at, row_len) row[at] -= overlap * other[at];
      }
      const float norm = __nvvm_sqrt_rn_f(dot(row, row, row_len));
      EACH(at, row_len) row[at] = !(norm < 1e-18f) ? row[at] / norm : is_last ? 0 : noise(start + at);
    }
  }
}
