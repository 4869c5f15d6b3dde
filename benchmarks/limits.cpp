// This machine's limits on the given threads. Prints bytes read a second and floating-point operations a second, each
// at its best, and then the bytes of a median run, which is less where other machines share the memory.
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
using Vector = float __attribute__((vector_size(64)));
#elif defined(__AVX2__)
using Vector = float __attribute__((vector_size(32)));
#else
using Vector = float __attribute__((vector_size(16)));
#endif

volatile float opaque = 1;  // keeps the compiler from removing the loops

// A new thread may otherwise share a core for much of a short run.
void take_core([[maybe_unused]] int index) {
#ifdef __linux__
  cpu_set_t allowed, own;
  sched_getaffinity(0, sizeof allowed, &allowed);
  CPU_ZERO(&own);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
    if (CPU_ISSET(cpu, &allowed) && !index--) CPU_SET(cpu, &own);
  sched_setaffinity(0, sizeof own, &own);
#endif
}

struct Seconds {
  double best, median;
};

template <class Task>
Seconds time_runs(int threads, Task task) {
  std::vector<double> times(15);
  for (double& time : times) {
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread)
      team.emplace_back([=] {
        take_core(thread);
        task(thread);
      });
    for (auto& member : team) member.join();
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  }
  std::sort(times.begin(), times.end());
  return {times[0], times[times.size() / 2]};
}

// One core reads faster from several places at once.
template <int kStreams>
Seconds read_seconds(int threads, const Vector* data, size_t count) {
  return time_runs(threads, [=](int thread) {
    const size_t each = count / threads / kStreams - 72;  // so that the streams fall in different cache sets
    Vector sums[kStreams] = {};
    for (size_t i = 0; i < each; ++i)
      for (int s = 0; s < kStreams; ++s) sums[s] += data[(thread * kStreams + s) * each + i];
    for (Vector sum : sums) opaque = sum[0];
  });
}

// How many lanes a second `multiply_add` gets through.
template <class MultiplyAdd>
double rate(int threads, MultiplyAdd multiply_add) {
  const size_t rounds = 30'000'000;
  const Seconds seconds = time_runs(threads, [=](int) {
    const Vector a = Vector{} + opaque * 0, b = Vector{} + opaque;
    Vector x[12];
    for (Vector& each : x) each = Vector{} + opaque;
    for (size_t i = 0; i < rounds; ++i)
#pragma GCC unroll 12
      for (Vector& each : x) each = multiply_add(each, a, b);
    for (Vector each : x) opaque = each[0];
  });
  return 12.0 * sizeof(Vector) / sizeof(float) * rounds * threads / seconds.best;
}

int main(int, char** argv) {
  const int threads = atoi(argv[1]);
  const size_t bytes = size_t{1} << 30, count = bytes / sizeof(Vector);
  auto* data = static_cast<Vector*>(aligned_alloc(2 << 20, bytes));
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  memset(data, 63, bytes);
  Seconds read{1e9, 1e9};
  for (auto reader : {read_seconds<1>, read_seconds<2>, read_seconds<4>, read_seconds<8>}) {
    const Seconds seconds = reader(threads, data, count);
    read = {std::min(read.best, seconds.best), std::min(read.median, seconds.median)};
  }
  double products = rate(threads, [](Vector x, Vector a, Vector b) { return x * a + b; });
#ifdef __AVX512BF16__
  const auto pairs = [](Vector x, Vector a, Vector b) { return _mm512_dpbf16_ps(x, __m512bh(a), __m512bh(b)); };
  products = std::max(products, 2 * rate(threads, pairs));
#endif
  printf("%g %g %g\n", bytes / read.best, 2 * products, bytes / read.median);
}
