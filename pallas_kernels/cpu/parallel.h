// A parallel loop on XLA's own threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "vectors.h"
#include "xla/ffi/api/ffi.h"

// Waking a thread takes as long as this many multiply-adds.
constexpr int64_t kWorkPerThread = 1 << 15;

// Calls task(i) for each i below `count`, on at most `max_threads` threads, this one included.
//
// Each thread starts on a contiguous share, which keeps its reads sequential, and then helps with the
// others'. The caller waits only for tasks that have begun, so a busy pool cannot block it.
template <typename Task>
void ParallelFor(xla::ffi::ThreadPool& pool, int64_t count, int64_t max_threads, const Task& task) {
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> num_taken{0}, num_done{0};
  };
  const int64_t num_threads = std::max<int64_t>(1, std::min({pool.num_threads(), count, max_threads}));
  auto shares = std::make_shared<std::vector<Share>>(num_threads);  // a late helper outlives this call
  auto start = [=](int64_t share) { return count * share / num_threads; };
  auto work = [=, task = &task](int64_t thread) {
    int64_t num_done = 0;
    for (int64_t offset = 0; offset < num_threads; ++offset) {
      const int64_t share = (thread + offset) % num_threads, end = start(share + 1);
      for (int64_t i; (i = start(share) + (*shares)[share].num_taken++) < end; ++num_done) (*task)(i);
    }
    (*shares)[0].num_done += num_done;
  };
  for (int64_t thread = 1; thread < num_threads; ++thread) pool.Schedule([=] { work(thread); });
  work(0);
  while ((*shares)[0].num_done < count) std::this_thread::yield();
}
