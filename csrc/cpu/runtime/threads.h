// Dynamic scheduling of tasks on torch's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <stdexcept>
#include <thread>

#include "cpu/runtime/interrupt.h"

namespace rotsym {

// Hands out task numbers in rising order, each to one thread.
class TaskQueue {
 public:
  // `instructions` estimates all tasks together, and sets how often the caller's thread checks for an interrupt.
  TaskQueue(int64_t tasks, double instructions, Interrupt* interrupt)
      : tasks_(tasks),
        per_task_(static_cast<int64_t>(std::min(instructions / std::max<int64_t>(tasks, 1), 1e18))),
        interrupt_(interrupt),
        check_(interrupt) {}

  bool next(int64_t& task) {
    if (interrupt_ && interrupt_->stopped()) throw Interrupt::Stopped();
    if (interrupt_ && interrupt_->on_calling_thread()) check_.after(per_task_);
    return !closed_ && (task = next_++) < tasks_;
  }

  // An ordered critical section: runs `step` after those of all earlier tasks. A reduction done here is the same on any
  // number of threads.
  template <class Step>
  void in_order(int64_t task, Step step) {
    while (turn_.load(std::memory_order_acquire) != task) {
      if (closed_) return;
      if (interrupt_) interrupt_->check();
      std::this_thread::yield();
    }
    step();
    turn_.store(task + 1, std::memory_order_release);
  }

  // Drops the tasks and the steps that have not begun.
  void close() { closed_ = true; }
  void fail(std::exception_ptr error) {
    close();
    if (!failed_.exchange(true)) error_ = error;
  }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t tasks_, per_task_;
  Interrupt* const interrupt_;
  InterruptCheck check_;  // used by the calling thread only
  std::atomic<int64_t> next_{0}, turn_{0};
  std::atomic<bool> closed_{false}, failed_{false};
  std::exception_ptr error_;
};

struct Threads {
  // The signature of libtorch's torch_parallel_for, which returns 0 on success.
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void*);

  ParallelFor parallel_for;
  int count;
  Interrupt* interrupt = nullptr;  // null if the call cannot be interrupted
  double job = 0;                  // the estimate last given to worth()

  // The threads to use for a job of about so many instructions: only this one, if waking the others would take longer.
  Threads worth(double instructions) const {
    return instructions < 1.5e5 ? Threads{parallel_for, 1} : Threads{parallel_for, count, interrupt, instructions};
  }

  // Calls worker(queue) on each thread. parallel_for splits statically, so the queue evens out the load.
  template <class Worker>
  void run(int64_t tasks, Worker worker) const {
    TaskQueue queue(tasks, job, interrupt);
    if (count == 1 || tasks <= 1) return worker(queue);
    std::atomic<int> busy{0};
    auto guarded = [&] {
      ++busy;
      try {
        worker(queue);
      } catch (...) {
        queue.fail(std::current_exception());
      }
      --busy;
      if (interrupt && interrupt->on_calling_thread()) watch(busy);
    };
    const auto call = [](int64_t, int64_t, void* body) { (*static_cast<decltype(guarded)*>(body))(); };
    if (parallel_for(0, std::min<int64_t>(count, tasks), 1, call, &guarded) != 0)
      throw std::runtime_error("torch could not start its threads");
    queue.rethrow();
  }

  template <class Task>
  void for_each(int64_t tasks, Task task) const {
    run(tasks, [&](TaskQueue& queue) {
      for (int64_t i; queue.next(i);) task(i);
    });
  }

 private:
  // The calling thread cannot check for an interrupt at torch's barrier, so it waits for the others here.
  void watch(const std::atomic<int>& busy) const {
    constexpr int kSpins = 20000;
    constexpr std::chrono::microseconds kNap(100);
    for (int spins = 0; busy > 0 && !interrupt->ask();) {
      if (spins < kSpins) {
        ++spins;
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kNap);
      }
    }
  }
};

}  // namespace rotsym
