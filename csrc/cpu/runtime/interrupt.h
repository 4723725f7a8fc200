// Stops a long call when its caller asks, as at Ctrl-C.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace rotsym {

// One for each call. Only the thread that made it polls `should_stop`; the others read the flag that it sets.
class Interrupt {
 public:
  struct Stopped {};

  explicit Interrupt(bool (*should_stop)()) : should_stop_(should_stop) {}

  bool stopped() const { return stopped_.load(std::memory_order_relaxed); }
  bool on_calling_thread() const { return std::this_thread::get_id() == caller_; }

  // Throws Stopped if the call is to stop.
  void check() {
    if (ask()) throw Stopped();
  }

  // Whether the call is to stop.
  bool ask() {
    if (stopped() || !on_calling_thread()) return stopped();
    const Clock::time_point now = Clock::now();
    if (now < due_) return false;
    // The first poll only starts the clock, so that short calls never wait for the GIL.
    if (due_ != Clock::time_point() && should_stop_()) stopped_ = true;
    due_ = Clock::now() + kPeriod;
    return stopped();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPeriod{100};

  bool (*const should_stop_)();
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point due_;
  std::atomic<bool> stopped_{false};
};

// Counts work and checks every few milliseconds' worth, so that inner loops can call it without reading the clock.
class InterruptCheck {
 public:
  explicit InterruptCheck(Interrupt* interrupt) : interrupt_(interrupt) {}

  void after(int64_t operations) {
    constexpr int64_t kOperations = 1 << 23;
    if ((done_ += operations) < kOperations) return;
    done_ = 0;
    if (interrupt_) interrupt_->check();
  }

 private:
  Interrupt* interrupt_;  // or null
  int64_t done_ = 0;
};

}  // namespace rotsym
