// The extension module. pyguard_kernels/_native.pyi documents what it exports.
#include <pthread.h>
#include <pybind11/stl.h>

#include <cstdio>
#include <cstdlib>

#include "cpu/isa.h"
#include "python/call.h"
#include "python/reports.h"
#include "python/scan.h"

namespace pg::python {
namespace {

void after_fork() {
  use_one_thread();
  if constexpr (cuda::kBuilt) cuda::forget_after_fork();
}

// Runs after the interpreter has closed its files, when the status can be set without losing any.
void exit_with_failure() {
  std::fflush(nullptr);
  std::_Exit(1);
}

}  // namespace

PYBIND11_MODULE(PG_MODULE, module) {
  attach_to_torch();
  pthread_atfork(nullptr, nullptr, after_fork);
  if (const char* isa = std::getenv("PYGUARD_ISA"); isa && *isa) cpu::select_isa(isa);

  py::register_local_exception<cuda::Unserved>(module, "Unserved", PyExc_RuntimeError);
  py::register_local_exception<TooManyDims>(module, "TooManyDims", PyExc_ValueError);
  py::register_local_exception<Unreadable>(module, "Unreadable", PyExc_ValueError);
#ifdef PG_CUDA_VERSION
  module.attr("cuda_version") = PG_CUDA_VERSION;
  module.attr("cuda_architectures") = PG_CUDA_ARCHITECTURES;
#else
  module.attr("cuda_version") = py::none();
  module.attr("cuda_architectures") = "";
#endif
  module.def("usable_isas", &cpu::usable_isas);
  module.def("current_isa", &cpu::current_isa);
  module.def("select_isa", &cpu::select_isa);
  module.def("threads", [] { return threads_for(INT64_MAX); });
  module.def("fail_at_exit", [] { Py_AtExit(exit_with_failure); });
  bind_reports(module);
  bind_scan(module);
  bind_class_losses(module);
  bind_pointwise(module);
}

}  // namespace pg::python
