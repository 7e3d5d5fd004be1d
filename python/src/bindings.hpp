// The parts of rankwise._core, each of which has a source of its own. A conversion must be the same
// in all sources, so nanobind's headers are included only here.

#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

namespace rankwise::python {

namespace nb = nanobind;

struct Rank;

void bind_config(nb::module_& module);
void bind_errors();
void bind_kernel_model(nb::module_& module);
void bind_messages(nb::module_& module);

/// These add methods to the class Rank.
void bind_host_calls(nb::class_<Rank>& rank);
void bind_gpu_calls(nb::class_<Rank>& rank);
void bind_virtual_gpu(nb::module_& module, nb::class_<Rank>& rank);

}  // namespace rankwise::python
