// Compiled at run time for one model, with no headers. The caller defines:
//   ELEMENT_bf16, ELEMENT_f16 or ELEMENT_f32
//   HIDDEN        the model's width
//   LANES         elements in one load; divides HIDDEN
//   NORM_THREADS  add_norm's block size; a multiple of 32

typedef unsigned int u32;
typedef unsigned long long u64;

#if defined(ELEMENT_f32)
typedef float Element;
__device__ inline float widen(Element x) { return x; }
__device__ inline Element narrow(float x) { return x; }
#elif defined(ELEMENT_f16)
typedef unsigned short Element;
__device__ inline float widen(Element x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}
__device__ inline Element narrow(float x) {
  Element bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#else
typedef unsigned short Element;
__device__ inline float widen(Element x) { return __uint_as_float((u32)x << 16); }
__device__ inline Element narrow(float x) {
#if __CUDA_ARCH__ >= 800
  Element bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
#endif

template <int N>
struct alignas(N * sizeof(Element)) Vector {
  Element lane[N];
};

__device__ inline u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

template <typename T>
__device__ inline T warp_sum(T x) {
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}

// Every kernel runs one block for each row.

struct Matrix {
  u32 seed, first_row, rows, first_column, columns, row_period, spread;
  float step, offset;
};

extern "C" __global__ void fill(Element* out, Matrix m) {
  u32 key = mix(m.seed ^ (m.first_row + blockIdx.x) % m.row_period) + m.first_column;
  out += (u64)blockIdx.x * m.columns;
  for (u32 column = threadIdx.x; column < m.columns; column += blockDim.x) {
    int n = (int)((mix(key + column) >> 16) * (2 * m.spread + 1) >> 16) - (int)m.spread;
    out[column] = narrow(m.offset + m.step * n);
  }
}

template <int N>
__device__ inline void swiglu_row(const Element* input, Element* out, u32 width) {
  const Vector<N>* gates = (const Vector<N>*)(input + 2ull * blockIdx.x * width);
  const Vector<N>* ups = gates + width / N;
  Vector<N>* results = (Vector<N>*)(out + (u64)blockIdx.x * width);
  for (u32 i = threadIdx.x; i < width / N; i += blockDim.x) {
    Vector<N> gate = gates[i], up = ups[i], result;
#pragma unroll
    for (int j = 0; j < N; j++) {
      float g = widen(gate.lane[j]);
      result.lane[j] = narrow(g / (1.0f + expf(-g)) * widen(up.lane[j]));
    }
    results[i] = result;
  }
}

extern "C" __global__ void swiglu(const Element* input, Element* out, u32 width) {
  if (width % LANES == 0) {
    swiglu_row<LANES>(input, out, width);
  } else {
    swiglu_row<1>(input, out, width);
  }
}

typedef Vector<LANES> Lanes;

extern "C" __global__ void move_rows(const Lanes* input, Lanes* out, u32 input_step, u32 out_step,
                                     u32 adds) {
  input += (u64)blockIdx.x * input_step * (HIDDEN / LANES);
  out += (u64)blockIdx.x * out_step * (HIDDEN / LANES);
  for (u32 i = threadIdx.x; i < HIDDEN / LANES; i += blockDim.x) {
    Lanes row = input[i];
    if (adds) {
      const Lanes sum = out[i];
#pragma unroll
      for (int j = 0; j < LANES; j++) row.lane[j] = narrow(widen(sum.lane[j]) + widen(row.lane[j]));
    }
    out[i] = row;
  }
}

// The row stays in registers between the add and the norm, so memory is read and written once.
// `out` may be `term`: each thread writes only what it has read itself.
extern "C" __global__ void __launch_bounds__(NORM_THREADS)
    add_norm(const Lanes* term, Lanes* residual, const Lanes* gain, Lanes* out, float epsilon) {
  constexpr int VECTORS = HIDDEN / LANES;
  constexpr int ROUNDS = (VECTORS + NORM_THREADS - 1) / NORM_THREADS;
  const u64 row = (u64)blockIdx.x * VECTORS;
  Lanes sums[ROUNDS], terms[ROUNDS], gains[ROUNDS];

#define EACH_VECTOR \
  _Pragma("unroll") for (int r = 0, i = threadIdx.x; r < ROUNDS; r++, i += NORM_THREADS) if (i < VECTORS)

#if __CUDA_ARCH__ >= 900
  // Launched while the kernel before it still runs, so it may only prefetch until that has ended.
  // That closes the gaps between kernels, which matter in a decode step.
  EACH_VECTOR asm volatile("prefetch.global.L2 [%0];" ::"l"(gain + i));
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif

  // All loads go out before the first store, which the compiler could not move them past.
  EACH_VECTOR {
    sums[r] = residual[row + i];
    terms[r] = term[row + i];
    gains[r] = gain[i];
  }
  float squares = 0.0f;
  EACH_VECTOR {
#pragma unroll
    for (int j = 0; j < LANES; j++) {
      sums[r].lane[j] = narrow(widen(sums[r].lane[j]) + widen(terms[r].lane[j]));
      squares += widen(sums[r].lane[j]) * widen(sums[r].lane[j]);
    }
    residual[row + i] = sums[r];
  }

  __shared__ float by_warp[NORM_THREADS / 32];
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = warp_sum(threadIdx.x % 32 < NORM_THREADS / 32 ? by_warp[threadIdx.x % 32] : 0.0f);
  const float scale = rsqrtf(squares / HIDDEN + epsilon);

  EACH_VECTOR {
    Lanes normed;
#pragma unroll
    for (int j = 0; j < LANES; j++) {
      normed.lane[j] = narrow(widen(sums[r].lane[j]) * scale * widen(gains[r].lane[j]));
    }
    out[row + i] = normed;
  }
}

extern "C" __global__ void verify(const Element* values, const float* expected, u64* tally,
                                  u32 period, float tolerance) {
  expected += blockIdx.x % period * HIDDEN;
  u64 right = 0, checksum = 0;
  for (u32 column = threadIdx.x; column < HIDDEN; column += blockDim.x) {
    const u64 index = (u64)blockIdx.x * HIDDEN + column;
    const float value = widen(values[index]), wanted = expected[column];
    right += fabsf(value - wanted) <= tolerance * fmaxf(fabsf(wanted), 1.0f);
    checksum += mix(mix((u32)index) ^ __float_as_uint(value));
  }
  right = warp_sum(right);
  checksum = warp_sum(checksum);
  if (threadIdx.x % 32 == 0) {
    atomicAdd(tally, right);
    atomicAdd(tally + 1, checksum);
  }
}
