// Reads torch tensors and NumPy arrays without linking to either library.
#pragma once

#include <pybind11/pybind11.h>

#include "core/view.h"
#include "cuda/api.h"

namespace pg::python {

namespace py = pybind11;

// Looks up what this file needs from torch. Call once, at import.
void attach_to_torch();

// True when nothing traces or intercepts torch's ops on this thread.
bool is_eager();
bool is_exact_tensor(PyObject* object);
// True for an exact Tensor or Parameter whose memory holds its values (no lazy negation).
bool is_plain_tensor(PyObject* object);

// False for what has no memory that the kernels can read: meta, sparse, complex, other devices.
// The view stays valid while the caller holds the object.
bool read_view(PyObject* object, View& view);

// Thrown where the caller has no other way to say that read_view failed.
struct Unreadable : std::runtime_error {
  Unreadable() : std::runtime_error("the kernels cannot read this tensor's memory") {}
};

cuda::Stream current_stream(int device);

// How many threads a job over this many bytes should use.
int threads_for(int64_t bytes);
void use_one_thread();

// Runs job(threads), without the GIL unless the job is over sooner than a hand-over would be.
template <class Job>
auto run_on_cpu(int64_t bytes, Job&& job) {
  if (bytes < (64 << 10)) return job(1);
  const int threads = threads_for(bytes);
  py::gil_scoped_release release;
  return job(threads);
}

}  // namespace pg::python
