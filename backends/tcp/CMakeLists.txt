rankwise_library(tcp
  src/tcp.cpp src/tcp_rank.cpp
  src/bootstrap/addresses.cpp src/bootstrap/bootstrap_root.cpp src/bootstrap/enrolment.cpp
    src/bootstrap/loopback.cpp src/bootstrap/rendezvous.cpp src/bootstrap/roster.cpp
    src/bootstrap/torch_store.cpp
  src/control/control.cpp src/control/coordinator.cpp src/control/stalled_links.cpp
    src/control/status.cpp src/control/survey.cpp
  src/data/connection_table.cpp src/data/link.cpp src/data/progress_engine.cpp
    src/data/request_transfers.cpp src/data/shared_memory_transport.cpp src/data/socket_transport.cpp
  src/dial/outgoing_dial.cpp src/dial/process_dialer.cpp src/dial/thread_dialer.cpp
  src/handshake/connector.cpp src/handshake/handshake.cpp src/handshake/handshake_acceptor.cpp
    src/handshake/secret_file.cpp
  src/membership/member_connection.cpp src/membership/member_network.cpp
    src/membership/membership_file.cpp src/membership/tcp_member.cpp src/membership/wire.cpp
  src/socket/close_on_fork.cpp src/socket/failure.cpp
    src/socket/message.cpp src/socket/message_socket.cpp src/socket/rank_runs.cpp
    src/socket/shared_segment.cpp src/socket/sockets.cpp src/socket/unix_sockets.cpp)
target_link_libraries(rankwise_tcp
  PUBLIC rankwise::core
  PRIVATE OpenSSL::Crypto
    $<BUILD_INTERFACE:Boost::headers> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# GCC warns of Asio's fences under TSan, which runs clean all the same.
target_compile_options(rankwise_tcp PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
