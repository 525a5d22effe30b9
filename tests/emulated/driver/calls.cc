// The log of calls, and the switches that tests set.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <map>

#include "device.h"

namespace {
constexpr int FAULT_STATUS = 70;
auto &mutex = *new std::mutex;
auto &counts = *new std::map<std::string, long>;
std::atomic<bool> dry;
std::atomic<void (*)(const char *)> wait_observer;
}  // namespace

void fail(const std::string &why) {
  fprintf(stderr, "emulated device: %s\n", why.c_str());
  _exit(FAULT_STATUS);
}

void count_call(const char *name) {
  if (dry) return;
  std::lock_guard lock(mutex);
  counts[name]++;
}

void count_wait(const char *name) {
  count_call(name);
  if (auto observer = wait_observer.load()) observer(name);
}

bool is_dry() { return dry; }

EXPORTED void emulated_fail(const char *why) { fail(why); }
EXPORTED void emulated_count_call(const char *name) { count_call(name); }
EXPORTED void emulated_set_dry(bool on) { dry = on; }
EXPORTED void emulated_observe_waits(void (*observer)(const char *)) { wait_observer = observer; }

// Lines of "name count", since the last time.
EXPORTED const char *emulated_take_calls() {
  static thread_local std::string lines;
  std::lock_guard lock(mutex);
  lines.clear();
  for (auto &[name, count] : counts) lines += name + " " + std::to_string(count) + "\n";
  counts.clear();
  return lines.c_str();
}
