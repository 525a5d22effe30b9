// What a translated kernel and the driver agree on. It is C, because the kernels are.
#pragma once
#include <stdint.h>

enum { WARP_SIZE = 32, MAX_PARAMETERS = 128 };

// Why a thread gave way to the others.
typedef enum { READY, AT_WARP_EXCHANGE, AT_BARRIER, FINISHED } Pause;

// What the threads of one launch share.
typedef struct Launch {
  uint32_t grid[3], threads;
  const uint64_t *parameters;
  // These two end the process with the kernel's name and `line`, as in "kernel.py:60".
  char *(*checked)(struct Launch *, uint64_t address, int bytes, const char *line);
  void (*fail)(struct Launch *, const char *what, const char *line);
  int (*is_removed)(const char *instruction);  // as in "barrier kernel.py:60"
} Launch;

typedef struct {
  Launch *launch;
  uint32_t id, program[3];
  int resume_at;
  Pause pause;
  uint64_t *registers;
  char *shared;
  uint32_t offered;       // to its warp, at an exchange
  const uint32_t *lanes;  // what each thread of its warp offered
} Thread;

typedef struct {
  const char *name;
  Pause (*resume)(Thread *);
  int registers, parameters, parameter_bytes[MAX_PARAMETERS];
} Kernel;
