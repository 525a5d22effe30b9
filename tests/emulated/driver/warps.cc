// Runs a kernel. A few programs are resident at once, and their warps take turns in a seeded
// random order, so a missing barrier or atomic gives a wrong result.
#include <fnmatch.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>
#include <span>

#include "device.h"

namespace {
constexpr size_t RESIDENT_PROGRAMS = 4;
constexpr int TURN_LENGTHS = 8;  // a turn is 1, 2, 4 ... 128 pauses long
constexpr char SOIL = 0x5A;
std::atomic<unsigned> next_seed;
std::atomic<bool> is_coherent = true;
auto &removed_pattern = *new std::string;

struct CheckedLaunch : Launch {
  const Kernel &kernel;
  Allocation recent;
  alignas(32) char stale_memory[32];
};

void fail_in(Launch *launch, const char *what, const char *line) {
  fail(std::string(what) + " in " + static_cast<CheckedLaunch *>(launch)->kernel.name + ", " + line);
}

char *checked(Launch *launch, uint64_t address, int bytes, const char *line) {
  Allocation &recent = static_cast<CheckedLaunch *>(launch)->recent;
  auto *pointer = reinterpret_cast<char *>(address);
  if (!recent.holds(address, bytes)) recent = allocation_at(pointer);
  if (!recent.holds(address, bytes)) fail_in(launch, "illegal address", line);
  if (address % bytes) fail_in(launch, "misaligned address", line);
  if (recent.is_pinned && !is_coherent) return static_cast<CheckedLaunch *>(launch)->stale_memory;
  return pointer;
}

int is_removed(const char *instruction) {
  return !removed_pattern.empty() && fnmatch(removed_pattern.c_str(), instruction, 0) == 0;
}

class Program {
 public:
  Program(CheckedLaunch &launch, size_t shared_bytes)
      : launch_(launch),
        threads_(launch.threads),
        registers_(launch.threads * launch.kernel.registers),
        lanes_(launch.threads),
        shared_(shared_bytes) {}

  bool is_running() const { return is_running_; }

  void start(uint32_t number) {
    auto [width, height, depth] = launch_.grid;
    std::ranges::fill(shared_, SOIL);
    for (uint32_t id = 0; id < threads_.size(); id++) {
      threads_[id] = {.launch = &launch_,
                      .id = id,
                      .program = {number % width, number / width % height, number / width / height},
                      .registers = registers_.data() + id * launch_.kernel.registers,
                      .shared = shared_.data(),
                      .lanes = &lanes_[id - id % WARP_SIZE]};
    }
    is_running_ = true;
  }

  void give_a_warp_a_turn(std::minstd_rand &random) {
    size_t first = random() % (threads_.size() / WARP_SIZE) * WARP_SIZE;
    for (int pauses = 1 << random() % TURN_LENGTHS; pauses > 0; pauses--) {
      if (!advance_warp(first)) return pass_barrier_or_end();
    }
  }

 private:
  // False once it waits at a barrier, or has finished.
  bool advance_warp(size_t first) {
    std::span warp(&threads_[first], WARP_SIZE);
    int paused[FINISHED + 1] = {};
    for (Thread &thread : warp) {
      if (thread.pause == READY) thread.pause = launch_.kernel.resume(&thread);
      paused[thread.pause]++;
    }
    if (paused[READY] || !paused[AT_WARP_EXCHANGE]) return paused[READY];
    if (paused[AT_WARP_EXCHANGE] < WARP_SIZE) fail_in(&launch_, "divergence", "at a shuffle");
    for (Thread &thread : warp) {
      lanes_[thread.id] = thread.offered;
      thread.pause = READY;
    }
    return true;
  }

  void pass_barrier_or_end() {
    auto is_held = [](Thread &thread) { return thread.pause >= AT_BARRIER; };
    if (!std::ranges::all_of(threads_, is_held)) return;
    const Thread leader = threads_[0];
    is_running_ = leader.pause == AT_BARRIER;
    for (Thread &thread : threads_) {
      if (thread.pause != leader.pause || (is_running_ && thread.resume_at != leader.resume_at)) {
        fail_in(&launch_, "divergence", "at a barrier");
      }
      thread.pause = READY;
    }
  }

  CheckedLaunch &launch_;
  std::vector<Thread> threads_;
  std::vector<uint64_t> registers_;
  std::vector<uint32_t> lanes_;
  std::vector<char> shared_;
  bool is_running_ = false;
};
}  // namespace

void run_kernel(const Kernel &kernel, const CUlaunchConfig &shape, const uint64_t *parameters) {
  CheckedLaunch launch{{.grid = {shape.gridDimX, shape.gridDimY, shape.gridDimZ},
                        .threads = shape.blockDimX,
                        .parameters = parameters,
                        .checked = checked,
                        .fail = fail_in,
                        .is_removed = is_removed},
                       kernel};
  std::minstd_rand random(std::mt19937(next_seed++)());
  std::vector<uint32_t> waiting(shape.gridDimX * shape.gridDimY * shape.gridDimZ);
  std::iota(waiting.begin(), waiting.end(), 0);
  std::ranges::shuffle(waiting, random);

  std::vector resident(std::min(RESIDENT_PROGRAMS, waiting.size()),
                       Program(launch, shape.sharedMemBytes));
  for (size_t unfinished = waiting.size(); unfinished > 0;) {
    Program &program = resident[random() % resident.size()];
    if (program.is_running()) {
      program.give_a_warp_a_turn(random);
      unfinished -= !program.is_running();
    } else if (!waiting.empty()) {
      program.start(waiting.back());
      waiting.pop_back();
    }
  }
}

// See remove_instructions in device.py.
EXPORTED void emulated_remove(const char *pattern) { removed_pattern = pattern; }

EXPORTED void emulated_lose_coherence() { is_coherent = false; }
