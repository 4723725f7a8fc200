// Tasks shared out among the caller's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <stdexcept>
#include <thread>

namespace rotsym {

// Hands out task numbers in rising order, each to one thread.
class Queue {
 public:
  explicit Queue(int64_t tasks) : tasks_(tasks) {}

  bool next(int64_t& task) { return !failed_ && (task = next_++) < tasks_; }

  // Runs `step` once every earlier task has run its own, so that sums do not depend on the threads.
  template <class Step>
  void in_order(int64_t task, Step step) {
    while (turn_.load(std::memory_order_acquire) != task) {
      if (failed_) return;
      std::this_thread::yield();
    }
    step();
    turn_.store(task + 1, std::memory_order_release);
  }

  void fail(std::exception_ptr error) {
    if (!failed_.exchange(true)) error_ = error;
  }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t tasks_;
  std::atomic<int64_t> next_{0}, turn_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

struct Threads {
  // The signature of libtorch's torch_parallel_for, which returns 0 on success.
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void*);

  ParallelFor parallel_for;
  int count;

  // Just this thread, where waking the others would take longer than the job's `instructions`.
  Threads worth(double instructions) const { return {parallel_for, instructions < 1.5e5 ? 1 : count}; }

  // Calls worker(queue) on each thread. parallel_for splits statically, so the queue evens out the load.
  template <class Worker>
  void run(int64_t tasks, Worker worker) const {
    Queue queue(tasks);
    if (count == 1 || tasks <= 1) return worker(queue);
    auto guarded = [&] {
      try {
        worker(queue);
      } catch (...) {
        queue.fail(std::current_exception());
      }
    };
    const auto call = [](int64_t, int64_t, void* body) { (*static_cast<decltype(guarded)*>(body))(); };
    if (parallel_for(0, std::min<int64_t>(count, tasks), 1, call, &guarded) != 0)
      throw std::runtime_error("torch could not start its threads");
    queue.rethrow();
  }

  template <class Task>
  void for_each(int64_t tasks, Task task) const {
    run(tasks, [&](Queue& queue) {
      for (int64_t i; queue.next(i);) task(i);
    });
  }
};

}  // namespace rotsym
