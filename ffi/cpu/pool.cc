#include "cpu/pool.h"

#include <pthread.h>

#include "core/stats.h"
#include "cpu/cores.h"

namespace jo {

Worker::Worker() : thread_([this] { serve(); }) {}

Worker::~Worker() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Worker::submit(std::function<void()> task) {
  {
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(task));
  }
  wake_.notify_one();
}

void Worker::serve() {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "jax_offload");
#endif
  for (;;) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const std::function<void()> task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task();
  }
}

Pool& Pool::shared() {
  // Never destroyed: an exit must not wait for workers, and a forked child has none to join.
  static Pool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
    return new Pool;
  }();
  return *pool;
}

std::vector<Worker*> Pool::workers(int count) {
  std::vector<Worker*> first = helpers(count);
  counters[kThreads] = first.size();
  return first;
}

std::vector<Worker*> Pool::helpers(int count) {
  if (count == 0) count = locality_ ? locality_->threads : available_cores();
  std::lock_guard lock(mutex_);
  while (std::ssize(workers_) < count) {
    workers_.push_back(std::make_unique<Worker>());
    if (locality_) workers_.back()->submit([this] { bind_to_cores(locality_->cores); });
  }
  std::vector<Worker*> first;
  for (int i = 0; i < count; ++i) first.push_back(workers_[i].get());
  return first;
}

void TaskGroup::submit(Worker& worker, std::function<void()> task, std::function<void()> always) {
  {
    std::lock_guard lock(mutex_);
    ++running_;
  }
  worker.submit([this, task = std::move(task), always = std::move(always)] {
    std::unique_lock lock(mutex_);
    std::exception_ptr error = error_;
    lock.unlock();
    try {
      if (!error) task();
    } catch (...) {
      error = std::current_exception();
    }
    if (always) always();
    lock.lock();
    if (!error_) error_ = error;
    error = nullptr;
    // Under the lock, since the waiter may destroy the group as soon as it sees zero.
    if (--running_ == 0) idle_.notify_all();
  });
}

void TaskGroup::wait() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [&] { return running_ == 0; });
  if (error_) std::rethrow_exception(error_);
}

}  // namespace jo
