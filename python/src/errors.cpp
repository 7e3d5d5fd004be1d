// Turns the library's errors into the exceptions of rankwise/__init__.py, with hints in PyTorch's
// terms.

#include <fmt/format.h>

#include "bindings.hpp"
#include "rankwise/detail/framework_gpu.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::python {
namespace {

constexpr std::string_view kTimeoutHint =
    "\nhint: a timeout that the program passes to PyTorch counts too, such as that of wait(), "
    "barrier(), new_group() or init_process_group()";

// rankwise/torch/_virtual/_allocation/_memory.py gives a block such a name.
constexpr std::string_view kReusedBlock = "reuses memory freed at ";

std::string hint_for(const detail::StreamRaceError::Facts& race) {
  const auto& [summary, earlier, later] = race;
  const std::string waiter = later.is_call ? "the current stream" : later.stream;
  if (earlier.is_call && earlier.waited) {
    return fmt::format(
        "only another stream has waited for the call at {}; before {}, let {} wait for that stream "
        "by wait_stream(), or for the call's work by wait()",
        earlier.location, later.location, waiter);
  }
  if (earlier.is_call) {
    return fmt::format("call wait() on the work of the call at {} before {}", earlier.location,
                       later.location);
  }
  if (later.on_host) {
    return fmt::format(
        "the copy at {} is non_blocking, and may not have ended; synchronize {}, or an event that "
        "was recorded after the copy, before {}",
        earlier.location, earlier.stream, later.location);
  }
  if (later.tensor_name.starts_with(kReusedBlock) && later.tensor_name != earlier.tensor_name) {
    return fmt::format(
        "the tensor of {0} was freed while {1} may still use it; call record_stream() on it with "
        "{1}, or let {2} wait for {1} before the tensor is freed",
        earlier.location, earlier.stream, waiter);
  }
  return fmt::format("{} must wait for {} after {} and before {}; use wait_stream() or an event",
                     waiter, earlier.stream, earlier.location, later.location);
}

template <class Kind>
void translate(const char* name) {
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* class_name) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Kind& error) {
          const nb::object type =
              nb::module_::import_("rankwise").attr(static_cast<char*>(class_name));
          std::string message = error.what();
          if constexpr (std::is_same_v<Kind, TimeoutError>) message += kTimeoutHint;
          if constexpr (std::is_same_v<Kind, detail::StreamRaceError>)
            message = error.facts().summary + "\nhint: " + hint_for(error.facts());
          const nb::object text = nb::bytes(message.c_str()).attr("decode")("utf-8", "replace");
          PyErr_SetObject(type.ptr(), type(text, error.ranks()).ptr());
        }
      },
      const_cast<char*>(name));
}

}  // namespace

void bind_errors() {
  translate<Error>("Error");  // The last one is tried first.
  translate<BackendError>("BackendError");
  translate<ConfigError>("ConfigError");
  translate<DeadlockError>("DeadlockError");
  translate<MismatchError>("MismatchError");
  translate<NumericError>("NumericError");
  translate<PeerError>("PeerError");
  translate<RaceError>("RaceError");
  translate<detail::StreamRaceError>("RaceError");
  translate<TimeoutError>("TimeoutError");
  translate<TrainingError>("TrainingError");
  translate<UsageError>("UsageError");
}

}  // namespace rankwise::python
