#include "cuda/driver.h"

#include <dlfcn.h>

#include <string>

#include "cuda/api.h"

namespace pg::cuda {
namespace {

Driver load_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw Unserved("libcuda.so.1 cannot be loaded");
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name));
    if (!function) throw Unserved(std::string("the driver lacks ") + name);
  };
  Driver loaded;
  find(loaded.init, "cuInit");
  find(loaded.get_device, "cuDeviceGet");
  find(loaded.retain_primary, "cuDevicePrimaryCtxRetain");
  find(loaded.get_current, "cuCtxGetCurrent");
  find(loaded.push, "cuCtxPushCurrent_v2");
  find(loaded.pop, "cuCtxPopCurrent_v2");
  return loaded;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load_driver();
  return loaded;
}

}  // namespace pg::cuda
