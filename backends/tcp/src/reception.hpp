#pragma once

#include <functional>
#include <list>
#include <memory>

#include "message.hpp"

namespace rankwise::tcp {

/// Accepts connections, and reads each one's first message side by side with the others', so that a
/// stray that stays silent blocks nobody. It works while its io_context runs.
class Reception {
 public:
  /// The host keeps a guest by moving from the socket. If it finds the greeting malformed and
  /// throws a JSON exception, the guest is dropped like any stray.
  using Host = std::function<void(const Json& greeting, Socket& socket)>;

  Reception(Acceptor& acceptor, Host host);
  Reception(const Reception&) = delete;
  Reception& operator=(const Reception&) = delete;
  /// Closes the acceptor, and drops those who have not greeted yet.
  ~Reception();

 private:
  void accept();
  void hear(const std::shared_ptr<Socket>& guest);

  Acceptor& acceptor_;
  Host host_;
  std::list<std::shared_ptr<Socket>> silent_;
  std::shared_ptr<bool> open_ = std::make_shared<bool>(true);  // For handlers that outlive this.
};

}  // namespace rankwise::tcp
