// A thread-local arena that persists between calls, because page faults cost more than a small call's arithmetic.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <vector>

namespace rotsym {

// A bump allocator of uninitialised, cache-line-aligned memory, which its destructor frees. A thread's Scratch objects
// nest like stack frames.
class Scratch {
 public:
  Scratch() : pool_(pool()), start_(pool_.used) { ++pool_.users; }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    pool_.used = start_;
    if (--pool_.users == 0 && pool_.peak > pool_.size && pool_.peak <= kKeptBytes) {
      pool_.lines.reset(new (std::nothrow) Line[pool_.peak / sizeof(Line)]);
      pool_.size = pool_.lines ? pool_.peak : 0;
    }
    if (pool_.users == 0) pool_.peak = 0;
  }

  // Only the thread's innermost Scratch may allocate.
  template <class T>
  T* take(ptrdiff_t count) {
    const size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line), offset = pool_.used / sizeof(Line);
    pool_.used += lines * sizeof(Line);
    if (pool_.used > pool_.peak) pool_.peak = pool_.used;
    if (pool_.used <= pool_.size) return reinterpret_cast<T*>(pool_.lines.get() + offset);
    overflow_.emplace_back(new Line[lines]);
    return reinterpret_cast<T*>(overflow_.back().get());
  }

 private:
#ifdef ROTSYM_SANITIZE
  static constexpr size_t kKeptBytes = 0;  // separate allocations let ASan see an overrun
#else
  static constexpr size_t kKeptBytes = size_t{64} << 20;
#endif
  struct alignas(64) Line {
    char bytes[64];
  };
  struct Pool {
    std::unique_ptr<Line[]> lines;
    size_t size = 0, used = 0, peak = 0;
    int users = 0;
  };
  static Pool& pool() {
    thread_local Pool pool;
    return pool;
  }

  Pool& pool_;
  const size_t start_;
  std::vector<std::unique_ptr<Line[]>> overflow_;  // what the pool could not hold this time
};

}  // namespace rotsym
