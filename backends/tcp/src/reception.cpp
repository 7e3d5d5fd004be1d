#include "reception.hpp"

#include "sockets.hpp"

namespace rankwise::tcp {

Reception::Reception(Acceptor& acceptor, Host host) : acceptor_(acceptor), host_(std::move(host)) {
  accept();
}

Reception::~Reception() {
  *open_ = false;
  ErrorCode ignored;
  acceptor_.close(ignored);
  for (const auto& guest : silent_) guest->close(ignored);
}

void Reception::accept() {
  acceptor_.async_accept([this, open = open_](const ErrorCode& error, Socket socket) {
    if (!*open) return;
    if (error) throw boost::system::system_error(error);
    prepare(socket);
    hear(silent_.emplace_back(std::make_shared<Socket>(std::move(socket))));
    accept();
  });
}

void Reception::hear(const std::shared_ptr<Socket>& guest) {
  read_message(*guest, kMaxGreetingBytes,
               [this, guest, open = open_](const ErrorCode& error, const Json& greeting) {
                 if (!*open) return;
                 silent_.remove(guest);
                 try {
                   if (!error) host_(greeting, *guest);
                 } catch (const Json::exception&) {
                   guest->close();
                 }
               });
}

}  // namespace rankwise::tcp
