// Worker threads, each with its own FIFO queue. They are ours because XLA lends its pool to CPU
// handlers only.
#pragma once

#include <cassert>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "cpu/locality.h"

namespace jo {

class Worker {
 public:
  Worker();
  ~Worker();  // finishes the queue first

  // Tasks run in the order given, and must not throw.
  void submit(std::function<void()> task);

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> queue_;
  bool stopping_ = false;
  std::thread thread_;
};

// Grows to the largest number of threads that was asked of it.
class Pool {
 public:
  Pool() = default;
  // Its workers stay on those cores, and by default there are as many as that share.
  explicit Pool(Locality locality) : locality_(std::move(locality)) {}

  // That of the CPU backend, whose tasks wait for no device. A forked child gets a new one.
  static Pool& shared();

  // The first `count` workers. Zero asks for as many as there are cores to run them.
  std::vector<Worker*> workers(int count);

  // The same for work that is no update, and so not the size that is reported.
  std::vector<Worker*> helpers(int count);

 private:
  const std::optional<Locality> locality_ = std::nullopt;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

// Counts tasks that are under way, and keeps the first error of any.
class TaskGroup {
 public:
  // Its tasks point to it. Without the lock, so that ThreadSanitizer sees a missing wait too.
  ~TaskGroup() { assert(running_ == 0); }

  // After an error, later tasks are passed over. `always` runs regardless, and must not throw.
  void submit(Worker& worker, std::function<void()> task, std::function<void()> always = {});

  // Returns once no task is left, by throwing their error if there was one.
  void wait();

 private:
  std::mutex mutex_;
  std::condition_variable idle_;
  int64_t running_ = 0;
  std::exception_ptr error_;
};

}  // namespace jo
