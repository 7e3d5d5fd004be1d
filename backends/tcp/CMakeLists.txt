rankwise_library(tcp
  src/addresses.cpp src/connection.cpp src/control.cpp src/driver.cpp src/failure.cpp
  src/front_door.cpp src/handshake.cpp src/judge.cpp src/link.cpp src/loopback.cpp src/mailbox.cpp
  src/message.cpp src/reception.cpp src/rendezvous.cpp src/roll_call.cpp src/sockets.cpp
  src/status.cpp src/survey.cpp src/tcp.cpp src/tcp_rank.cpp src/torch_store.cpp)
target_link_libraries(rankwise_tcp
  PUBLIC rankwise::core
  PRIVATE OpenSSL::Crypto
    $<BUILD_INTERFACE:Boost::headers> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# GCC warns of Asio's fences under TSan, which runs clean all the same.
target_compile_options(rankwise_tcp PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
