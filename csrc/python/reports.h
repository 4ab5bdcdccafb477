// Hands results to Python: None when clean, a dict of findings, or the ticket of a CUDA launch.
#pragma once

#include "python/tensors.h"

namespace pg::python {

py::dict to_python(const Failure& failure);

// Returns once the ticket has arrived. Other threads run meanwhile, and Ctrl-C is answered.
void wait_for(cuda::Ticket ticket);

// Runs launch(stream) on torch's current stream, once a report slot is free.
template <class Launch>
py::object launch_on(int device, Launch&& launch) {
  const cuda::Stream stream = current_stream(device);
  while (const cuda::Ticket oldest = cuda::ticket_in_the_way()) wait_for(oldest);
  return py::int_(launch(stream));
}

void bind_reports(py::module_& module);

}  // namespace pg::python
