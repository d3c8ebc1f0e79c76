// Stands in for XLA's thread pool.

#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/threads.h"

namespace bfc::tests {

class ThreadPool final : public cpu::Pool {
 public:
  explicit ThreadPool(int workers) : size_(workers + 1) {
    for (int i = 0; i < workers; ++i) workers_.emplace_back([this] { Work(); });
  }

  // Runs what is still queued first.
  ~ThreadPool() {
    for (size_t i = 0; i < workers_.size(); ++i) Schedule(nullptr);
    for (std::thread& worker : workers_) worker.join();
  }

  int size() const override { return size_; }
  void set_size(int size) { size_ = size; }

  // An empty task stops a worker.
  void Schedule(std::function<void()> task) override {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(task));
    ready_.notify_one();
  }

 private:
  void Work() {
    for (;;) {
      std::unique_lock lock(mutex_);
      ready_.wait(lock, [this] { return !queue_.empty(); });
      const std::function<void()> task = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      if (!task) return;
      task();
    }
  }

  int size_;
  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::function<void()>> queue_;
  std::vector<std::thread> workers_;
};

}  // namespace bfc::tests
