// The operations of a fused kernel. A block of threads runs each on its own few rows.
// `fused.py` defines the float type T and INLINING before this text, and the kernel after it.

typedef long long Index;
constexpr int THREADS = 256;
constexpr int SHARED = 40960 / sizeof(T);  // Entries of shared memory, for those that use it.

struct Place { char* address; Index per_member, per_step; };  // In bytes.

// Strides are in entries, and 0 along what is broadcast. `LOAD` entries can be read as one.
template <class E, Index PER_ROW, Index PER_COLUMN, int LOAD = 1>
struct Matrix {
  E* first;
  static constexpr Index per_row = PER_ROW, per_column = PER_COLUMN, load = LOAD;
  __device__ static Matrix at(char* address) { return {(E*)address}; }
  __device__ E& operator()(Index row, Index column) const {
    return first[row * PER_ROW + column * PER_COLUMN];
  }
  __device__ Matrix from(Index row, Index column = 0) const { return {&(*this)(row, column)}; }
  __device__ Matrix<E, PER_COLUMN, PER_ROW> transposed() const { return {first}; }
};

__device__ constexpr int least(int a, int b) { return a < b ? a : b; }
__device__ constexpr int most(int a, int b) { return a > b ? a : b; }
__device__ constexpr int parts(int whole, int part) { return (whole + part - 1) / part; }

__device__ inline T from_bits(Index bits) {
  return sizeof(T) == 4 ? T(__int_as_float(bits)) : T(__longlong_as_double(bits));
}

// Unlike CUDA's `max` and `min`, these keep a NaN.
template <class E> __device__ E maximum(E a, E b) { return b != b || a < b ? b : a; }
template <class E> __device__ E minimum(E a, E b) { return b != b || a > b ? b : a; }
template <class E> __device__ E sign(E x) { return x > 0 ? E(1) : x < 0 ? E(-1) : x; }
// Integers wrap around, as dropout needs.
__device__ inline int multiply(int a, int b) { return unsigned(a) * unsigned(b); }
template <class E> __device__ E multiply(E a, E b) { return a * b; }

// Call `store(row, column, load(row, column))` for each entry. Memory is slow to answer, so a
// thread asks for several entries before it uses the first.
template <int ROWS, int WIDTH, class Load, class Store>
__device__ void each_entry(int rows, Load load, Store store) {
  constexpr int AHEAD = least(4, parts(ROWS * WIDTH, THREADS));
  const int count = rows * WIDTH;
#pragma unroll 1
  for (int start = threadIdx.x; start < count; start += AHEAD * THREADS) {
    decltype(load(0, 0)) loaded[AHEAD];
#pragma unroll
    for (int u = 0; u < AHEAD; ++u)
      if (unsigned i = start + u * THREADS; i < count) loaded[u] = load(i / WIDTH, i % WIDTH);
#pragma unroll
    for (int u = 0; u < AHEAD; ++u)
      if (unsigned i = start + u * THREADS; i < count) store(i / WIDTH, i % WIDTH, loaded[u]);
  }
}

template <int ROWS, int WIDTH, class Out, class Entry>
__device__ void fill(int rows, Out out, Entry entry) {
  each_entry<ROWS, WIDTH>(rows, entry, [&](int r, int c, auto value) { out(r, c) = value; });
}

template <int ROWS, int WIDTH, class Out, class Numbers, class Source>
__device__ void gather(int rows, Out out, Numbers numbers, Source source) {
  fill<ROWS, WIDTH>(rows, out, [&](int r, int c) { return source(numbers(r, 0), c); });
}

template <int ROWS, int WIDTH, int RIGHT, class Out, class Left, class Right>
__device__ void outer(int rows, Out out, Left left, Right right) {
  auto entry = [&](int r, int c) { return left(r, c / RIGHT) * right(r, c % RIGHT); };
  fill<ROWS, WIDTH>(rows, out, entry);
}

template <int ROWS, int WIDTH, class Out, class Starts, class Stops, class Column>
__device__ void sum_ranges(int rows, Out out, Starts starts, Stops stops, Column column) {
  fill<ROWS, WIDTH>(rows, out, [&](int r, int) {
    T total = 0;
    for (Index k = starts(r, 0), stop = stops(r, 0); k < stop; ++k) total += column(k, 0);
    return total;
  });
}

template <int ROWS, int WIDTH, class A>
__device__ void flag_unless_finite(int rows, A a, Index flag) {
  auto check = [&](int, int, T x) { if (x - x != 0) *(int*)flag = 1; };
  each_entry<ROWS, WIDTH>(rows, [&](int r, int c) { return a(r, c); }, check);
}

// Each row's maximum or sum of the factors' product. `LANES` threads share a row: up to a warp of
// 32, or the whole block.
template <int ROWS, int WIDTH, int LANES, bool IS_MAX, class Out, class... Factors>
__device__ void reduce(int rows, int columns, Out out, Factors... factors) {
  __shared__ T of_warps[THREADS / 32];
  auto combine = [](T a, T b) { return IS_MAX ? maximum(a, b) : a + b; };
  const int lane = threadIdx.x % LANES;
  for (int start = 0; start < rows; start += THREADS / LANES) {
    const int r = start + threadIdx.x / LANES;
    T total = IS_MAX ? -T(__int_as_float(0x7f800000)) : 0;
#pragma unroll 4
    for (int c = lane; c < (r < rows ? columns : 0); c += LANES)
      total = combine(total, (factors(r, c) * ...));
    for (int away = least(LANES, 32) / 2; away; away /= 2)
      total = combine(total, __shfl_xor_sync(~0u, total, away));
    if (LANES > 32) {
      if (lane % 32 == 0) of_warps[lane / 32] = total;
      __syncthreads();
      for (int warp = 1; warp < THREADS / 32; ++warp) total = combine(total, of_warps[warp]);
      __syncthreads();
    }
    if (lane == 0 && r < rows) out(r, 0) = total;
  }
}

template <int N> struct alignas(least(16, N * sizeof(T))) Vector { T at[N]; };

// `DEPTH` rows of `WIDTH` entries, on their way from a matrix through registers to shared memory.
// It is read in lines, along which entries are neighbours in the matrix. A thread's entries lie at
// fixed distances from its first, so that their addresses cost nothing.
template <int DEPTH, int WIDTH, int PITCH, class Source>
struct Tile {
  static constexpr bool IN_ROWS = Source::per_column == 1;
  static constexpr int LOAD = Source::load, LINES = IN_ROWS ? DEPTH : WIDTH;
  static constexpr int LOADS = (IN_ROWS ? WIDTH : DEPTH) / LOAD;  // In a line.
  // Few threads share a line that is stored as a column, or they would meet in one memory bank.
  static constexpr int ACROSS = least(LOADS, most(IN_ROWS ? 32 : LOAD > 1 ? 4 : 8, THREADS / LINES));
  static constexpr int DOWN = THREADS / ACROSS;
  Vector<LOAD> held[parts(LINES, DOWN)][parts(LOADS, ACROSS)] = {};

  template <class Visit>
  __device__ void each(int depth, int width, Visit visit) {
    const int line = threadIdx.x / ACROSS, start = threadIdx.x % ACROSS * LOAD;
    const int lines = line < DOWN ? (IN_ROWS ? depth : width) - line : 0;
    const int length = (IN_ROWS ? width : depth) - start;
#pragma unroll
    for (int i = 0; i < parts(LINES, DOWN); ++i)
#pragma unroll
      for (int j = 0; j < parts(LOADS, ACROSS); ++j)
        if (const int down = i * DOWN, along = j * ACROSS * LOAD; down < lines && along < length)
          IN_ROWS ? visit(held[i][j], line, start, down, along)
                  : visit(held[i][j], start, line, along, down);
  }
  __device__ void fetch(Source source, int depth, int width) {
    each(least(depth, DEPTH), width, [&](auto& entries, int k, int j, int dk, int dj) {
      entries = *(Vector<LOAD>*)&source.from(k, j)(dk, dj);
    });
  }
  __device__ void put(T* shared) {
    each(DEPTH, WIDTH, [&](auto& entries, int k, int j, int dk, int dj) {
      T* to = shared + (k * PITCH + j) + (dk * PITCH + dj);
      if (IN_ROWS) *(Vector<LOAD>*)to = entries;
#pragma unroll
      for (int i = 0; i < LOAD * !IN_ROWS; ++i) to[i * PITCH] = entries.at[i];
    });
  }
};

// `out = a @ b`, or `out += a @ b`, for `width` columns of at most `WIDTH`. A thread computes `TALL`
// rows of 4 columns. Where that leaves threads idle, several slices of them share out the depth.
template <int ROWS, int WIDTH, int MOST_DEPTH, bool ADDS, class Out, class A, class B>
__device__ INLINING void product(int rows, int width, int depth, T* shared, Out out, A a, B b) {
  constexpr int TALL = least(ROWS, 4), BANDS = ROWS / TALL;
  constexpr int GROUPS = parts(parts(WIDTH, 4), parts(parts(WIDTH, 4), THREADS / BANDS));
  constexpr int COLUMNS = 4 * GROUPS, SLICES = least(THREADS / (BANDS * GROUPS), 32);
  // The padding spreads a column over the banks of shared memory.
  constexpr int PITCH_A = ROWS > 4 ? ROWS + 4 : ROWS, PITCH_B = COLUMNS + 4;
  constexpr int DEPTH = least(MOST_DEPTH, SHARED / (PITCH_A + PITCH_B) / 4 * 4);
  T *of_b = shared, *of_a = shared + DEPTH * PITCH_B;
  const int group = threadIdx.x % GROUPS, band = threadIdx.x / GROUPS % BANDS;
  const int slice = threadIdx.x / (GROUPS * BANDS);

#pragma unroll 1
  for (int left = 0; left < WIDTH; left += COLUMNS) {
    const int columns = least(COLUMNS, width - left);
    Tile<DEPTH, ROWS, PITCH_A, decltype(a.transposed())> tile_a;
    Tile<DEPTH, COLUMNS, PITCH_B, B> tile_b;
    Vector<4> sums[TALL] = {};
    // Each round asks for the next tiles, and meanwhile multiplies the last.
#pragma unroll 1
    for (int next = 0;; next += DEPTH) {
      if (next < depth) {
        tile_a.fetch(a.transposed().from(next), depth - next, rows);
        tile_b.fetch(b.from(next, left), depth - next, columns);
      }
      const int ready = next && slice < SLICES ? least(DEPTH, depth - next + DEPTH) : 0;
#pragma unroll 4
      for (int k = slice; k < ready; k += SLICES) {
        const auto x = *(Vector<TALL>*)(of_a + k * PITCH_A + band * TALL);
        const auto w = *(Vector<4>*)(of_b + k * PITCH_B + group * 4);
#pragma unroll
        for (int i = 0; i < TALL * 4; ++i) sums[i / 4].at[i % 4] += x.at[i / 4] * w.at[i % 4];
      }
      __syncthreads();
      if (next >= depth) break;
      tile_a.put(of_a), tile_b.put(of_b);
      __syncthreads();
    }
    if (slice < SLICES)
#pragma unroll
      for (int i = 0; i < TALL; ++i)
        *(Vector<4>*)(shared + (slice * ROWS + band * TALL + i) * COLUMNS + group * 4) = sums[i];
    __syncthreads();
    auto total = [&](int r, int c) {
      T sum = ADDS && c < columns ? out(r, left + c) : 0;
#pragma unroll
      for (int s = 0; s < SLICES; ++s) sum += shared[(s * ROWS + r) * COLUMNS + c];
      return sum;
    };
    auto store = [&](int r, int c, T sum) { if (c < columns) out(r, left + c) = sum; };
    each_entry<ROWS, COLUMNS>(rows, total, store);
  }
}

// The rows `numbers` of a CSR matrix, times `b`.
template <int ROWS, int WIDTH, class Out, class Numbers, class B, class Indices, class Values>
__device__ void sparse_product(int rows, Out out, Numbers numbers, B b, Indices starts,
                               Indices columns, Values values) {
  fill<ROWS, WIDTH>(rows, out, [&](int r, int c) {
    T total = 0;
    const Index row = numbers(r, 0), stop = starts(row + 1, 0);
#pragma unroll 4
    for (Index k = starts(row, 0); k < stop; ++k) total += values(k, 0) * b(columns(k, 0), c);
    return total;
  });
}

// The same rows transposed, times `b`. Atomic additions would come in any order, and a seed would
// no longer fix the bits. So a block owns the columns from `first` on. Each thread searches one
// row for them, and the rows that have any are packed, in order, into a small dense factor.
template <int ROWS, int WIDTH, class Out, class Numbers, class B, class Indices, class Values>
__device__ void sparse_transposed_product(int rows, int depth, T* shared, Index first, Out out,
                                          Numbers numbers, B b, Indices starts, Indices columns,
                                          Values values) {
  static_assert(THREADS * ROWS <= SHARED);
  __shared__ int of_warps[THREADS / 32], packed[THREADS];
  fill<ROWS, WIDTH>(rows, out, [](int, int) { return T(0); });
  for (int start = 0; start < depth; start += THREADS) {
    const int own = start + threadIdx.x, warp = threadIdx.x / 32;
    Index k = 0, stop = 0;
    if (own < depth) k = starts(numbers(own, 0), 0), stop = starts(numbers(own, 0) + 1, 0);
    for (Index high = stop; k < high;)
      if (Index middle = (k + high) / 2; columns(middle, 0) < first) k = middle + 1;
      else high = middle;
    auto is_inside = [&] { return k < stop && columns(k, 0) < first + rows; };
    const unsigned votes = __ballot_sync(~0u, is_inside());
    if (threadIdx.x % 32 == 0) of_warps[warp] = __popc(votes);
    const int count = __syncthreads_count(is_inside());
    if (is_inside()) {
      int place = __popc(votes & ((1u << threadIdx.x % 32) - 1));
      for (int earlier = 0; earlier < warp; ++earlier) place += of_warps[earlier];
      packed[place] = own;
      for (int r = 0; r < ROWS; ++r) shared[place * ROWS + r] = 0;
      for (; is_inside(); ++k) shared[place * ROWS + columns(k, 0) - first] += values(k, 0);
    }
    __syncthreads();
    if (count)
      fill<ROWS, WIDTH>(rows, out, [&](int r, int c) {
        T total = out(r, c);
#pragma unroll 8
        for (int i = 0; i < count; ++i) total += shared[i * ROWS + r] * b(packed[i], c);
        return total;
      });
    __syncthreads();
  }
}
