// Torch refuses CUDA in a forked child once the parent has so much as counted the devices. This
// device survives a fork until its first launch, so torch's handler for that is left out.
#include <dlfcn.h>

#include <cstring>

using Handler = void (*)();

// What pthread_atfork() calls in glibc.
extern "C" int __register_atfork(Handler before, Handler in_parent, Handler in_child, void *owner) {
  Dl_info library;
  if (dladdr(owner, &library) && strstr(library.dli_fname, "libtorch_python")) return 0;
  auto *next = reinterpret_cast<decltype(&__register_atfork)>(dlsym(RTLD_NEXT, __func__));
  return next(before, in_parent, in_child, owner);
}
