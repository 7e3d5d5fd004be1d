rankwise_library(tcp
  src/connection.cpp src/control.cpp src/driver.cpp src/failure.cpp src/link.cpp src/loopback.cpp
  src/message.cpp src/reception.cpp src/rendezvous.cpp src/sockets.cpp src/tcp.cpp src/tcp_rank.cpp)
target_link_libraries(rankwise_tcp
  PUBLIC rankwise::core
  PRIVATE $<BUILD_INTERFACE:Boost::headers> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# GCC warns of Asio's fences under TSan, which runs clean all the same.
target_compile_options(rankwise_tcp PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
