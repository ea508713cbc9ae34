// The loops of optimizer.cpp, which includes this once for each instruction set, with `Width` floats in a vector.
//
// They branch on types inside the loop, which costs nothing while it waits for memory.
// The 16-bit conversions are written out, because torch's would tie the build to one version of torch.
// On vectors, `a ? b : c` chooses in each lane.

typedef float Floats __attribute__((vector_size(4 * Width)));
typedef uint32_t Words __attribute__((vector_size(4 * Width)));
typedef uint16_t Halves __attribute__((vector_size(2 * Width)));

// From 16 bits to float32, exactly.
INLINE Floats widen(Words bits, Type type) {
  if (type == kBfloat16) return (Floats)(bits << 16);
  const Words magnitude = bits & 0x7fff;
  const Words finite = (Words)((Floats)((magnitude << 13) + (112 << 23)));
  const Words tiny = (Words)((Floats)(magnitude | 0x3f000000) - 0.5f);  // 0.5 has float16's smallest step as its unit
  const Words not_finite = (magnitude << 13) | 0x7f800000;
  const Words not_tiny = magnitude < 0x7c00 ? finite : not_finite;
  const Words wide = magnitude < 0x400 ? tiny : not_tiny;
  return (Floats)(wide | (bits & 0x8000) << 16);
}

// From float32 to 16 bits: to the nearest, ties to even.
INLINE Words narrow(Floats x, Type type) {
  const Words bits = (Words)x, magnitude = bits & 0x7fffffff, zero = {};
  if (type == kBfloat16) return magnitude > 0x7f800000 ? zero + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words tiny = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
  const Words huge = magnitude > 0x7f800000 ? zero + 0x7e00 : zero + 0x7c00;
  const Words not_tiny = magnitude < 143 << 23 ? normal : huge;
  const Words sign = bits >> 16 & 0x8000;
  return (magnitude < 113 << 23 ? tiny : not_tiny) | sign;
}

INLINE Words load_halves(Array array, int64_t at, int count) {
  Halves halves = {};
  std::memcpy(&halves, array.data + 2 * at, 2 * count);
  return __builtin_convertvector(halves, Words);
}

INLINE void store_halves(Array array, int64_t at, int count, Words bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  std::memcpy(array.data + 2 * at, &halves, 2 * count);
}

INLINE Floats load(Array array, int64_t at, int count) {
  if (array.type != kFloat32) return widen(load_halves(array, at, count), array.type);
  Floats x = {};
  std::memcpy(&x, array.data + 4 * at, 4 * count);
  return x;
}

// A bfloat16 moment rounds up with the probability of its remainder, so small changes are not lost on average.
INLINE void store(Array array, int64_t at, int count, Floats x, uint32_t seed = 0) {
  if (array.type == kFloat32) return (void)std::memcpy(array.data + 4 * at, &x, 4 * count);
  Words noise;
  for (int lane = 0; lane < Width; ++lane) noise[lane] = lane;
  noise = (noise + (uint32_t)at) * 0x9e3779b9u + seed;
  noise = (noise ^ noise >> 16) * 0x7feb352du;
  noise = (noise ^ noise >> 15) * 0x846ca68bu;
  store_halves(array, at, count, x == x ? ((Words)x + (noise >> 16)) >> 16 : Words{} + 0x7fc0);
}

// One vector of a step: w is the weight, g its gradient, and m and v are the first and second moments.
INLINE void update(const Update& u, int64_t at, int count) {
  Floats w = load(u.master, at, count), m = load(u.first, at, count);
  if (u.follow_copy) {
    const Words current = load_halves(u.copy, at, count);
    w = current == narrow(w, u.copy.type) ? w : widen(current, u.copy.type);
  }
  Floats g = load(u.grad, at, count) * u.grad_scale, direction;
  if (u.l2 != 0) g += w * u.l2;
  if (u.second.data) {
    m += (g - m) * u.rest1;
    Floats v = load(u.second, at, count) * u.beta2 + g * g * u.rest2;
    store(u.second, at, count, v, u.seed * 0x85ebca6bu + 1);
    for (int lane = 0; lane < Width; ++lane) v[lane] = __builtin_sqrtf(v[lane]);
    direction = m / (v * u.second_scale + u.eps);
  } else {
    const Floats blend = m * u.beta1 + g * u.rest1, zero = {};
    direction = blend > 0 ? zero + 1 : blend;  // the sign, which keeps zero and NaN
    direction = blend < 0 ? zero - 1 : direction;
    m += (g - m) * u.rest2;
  }
  store(u.first, at, count, m, u.seed * 0xc2b2ae35u);
  w = w * u.keep - direction * u.step_size;
  store(u.master, at, count, w);
  if (u.copy.data) store_halves(u.copy, at, count, narrow(w, u.copy.type));
}

INLINE double squares(Array grad, int64_t at, int64_t stop) {
  double total = 0;
  while (at < stop) {  // in short spans, so that float32 sums stay exact enough
    Floats sums[4] = {};
    const int64_t end = std::min<int64_t>(at + 256 * Width, stop);
    for (; at + 4 * Width <= end; at += 4 * Width)
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) {
        const Floats x = load(grad, at + k * Width, Width);
        sums[k] += x * x;
      }
    for (; at < end; at += Width) {
      const Floats x = load(grad, at, std::min<int64_t>(Width, end - at));
      sums[0] += x * x;
    }
    const Floats sum = sums[0] + sums[1] + (sums[2] + sums[3]);
    for (int lane = 0; lane < Width; ++lane) total += sum[lane];
  }
  return total;
}

// Updates a span of one tensor, or sums its squared gradients if it has no master.
double run(const Update& shared, int64_t at, int64_t stop) {
  const Update u = shared;  // a local copy, which the stores cannot alias
  if (!u.master.data) return squares(u.grad, at, stop);
  for (; at + Width <= stop; at += Width) update(u, at, Width);
  if (at < stop) update(u, at, stop - at);
  return 0;
}
