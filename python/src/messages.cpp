// Messages on the socket between a simulated rank's process and the simulator. Each is its length
// in 8 bytes, and then its contents.
//
// No signal handler of Python's runs within one of these functions. So a handler finds the socket
// between two exchanges, and may make calls itself, as it may under torchrun.

#include <sys/mman.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdint>
#include <span>
#include <string>
#include <system_error>

#include "bindings.hpp"

namespace rankwise::python {
namespace {

/// Repeats `transfer`, which is send() or recv(), until all the bytes have moved.
template <class Byte, class Transfer>
bool transfer_all(int socket, std::span<Byte> bytes, Transfer transfer) {
  while (!bytes.empty()) {
    const ssize_t count = transfer(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count > 0) {
      bytes = bytes.subspan(count);
    } else if (count == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

/// Returns false if the other end has closed the socket.
bool send_message(int socket, const nb::bytes& message) {
  const std::uint64_t length = message.size();
  std::string whole(reinterpret_cast<const char*>(&length), sizeof(length));
  whole.append(message.c_str(), length);
  const nb::gil_scoped_release release;
  return transfer_all(socket, std::span(whole), send);
}

/// Returns nothing if the other end has closed the socket.
std::optional<nb::bytes> receive_message(int socket) {
  std::string message;
  {
    const nb::gil_scoped_release release;
    std::uint64_t length = 0;
    if (!transfer_all(socket, std::as_writable_bytes(std::span(&length, 1)), recv)) return {};
    message.resize(length);
    if (!transfer_all(socket, std::span(message), recv)) return {};
  }
  return nb::bytes(message.data(), message.size());
}

/// Sends the message, and receives the answer.
std::optional<nb::bytes> exchange_messages(int socket, const nb::bytes& message) {
  return send_message(socket, message) ? receive_message(socket) : std::nullopt;
}

/// Returns the descriptor of a new file in memory. Some builds of Python lack os.memfd_create.
int make_memory_file() {
  const int file = memfd_create("rankwise arena", MFD_CLOEXEC);
  if (file < 0) throw std::system_error(errno, std::generic_category(), "memfd_create");
  return file;
}

}  // namespace

void bind_messages(nb::module_& module) {
  module.def("make_memory_file", &make_memory_file);
  module.def("send_message", &send_message);
  module.def("receive_message", &receive_message);
  module.def("exchange_messages", &exchange_messages);
}

}  // namespace rankwise::python
