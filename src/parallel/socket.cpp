#include "parallel/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <memory>

#include "base/error.h"

namespace graft::parallel {
namespace {

constexpr int kConnectMilliseconds = 3000;
constexpr size_t kLongestLine = 4096;
constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Addresses resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first) != 0) first = nullptr;
  return {first, freeaddrinfo};
}

void set_option(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.number(), level, option, &value, sizeof value);
}

Socket::Address address_of(int descriptor, int (*get)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (get(descriptor, address, &length) != 0 || getnameinfo(address, length, host.data(), host.size(), port.data(),
                                                            port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  constexpr std::string_view kMapped = "::ffff:";  // An IPv6 socket reports an IPv4 address with this prefix.
  const std::string_view digits = host.data();
  return {std::string(digits.substr(digits.starts_with(kMapped) ? kMapped.size() : 0)), std::stoi(port.data())};
}

bool has_connected(const Descriptor& socket) {
  pollfd writable{socket.number(), POLLOUT};
  int error = 0;
  socklen_t length = sizeof error;
  return poll(&writable, 1, kConnectMilliseconds) == 1 &&
         getsockopt(socket.number(), SOL_SOCKET, SO_ERROR, &error, &length) == 0 && error == 0;
}

}  // namespace

bool is_loopback(const std::string& host) {
  in_addr address{};
  return host == "localhost" || host == "::1" ||
         (inet_pton(AF_INET, host.c_str(), &address) == 1 && ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET);
}

Socket::Socket(Descriptor descriptor) : descriptor_(std::move(descriptor)) {
  if (descriptor_) set_option(descriptor_, IPPROTO_TCP, TCP_NODELAY, 1);
}

Socket Socket::listen(const std::string& host, int port) {
  using Hosts = std::vector<std::string>;
  int error = EADDRNOTAVAIL;
  // "::" accepts IPv4 too, but a machine may have no IPv6.
  for (const std::string& own :
       is_loopback(host) ? Hosts{host == "localhost" ? kLoopback : host} : Hosts{"::", "0.0.0.0"}) {
    const Addresses address = resolve(own, port);
    if (!address) continue;
    Descriptor socket(::socket(address->ai_family, SOCK_STREAM | kFlags, 0));
    // With this, a restart needn't wait for the last run's connections to expire.
    set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address->ai_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(socket.number(), address->ai_addr, address->ai_addrlen) == 0 && ::listen(socket.number(), SOMAXCONN) == 0)
      return Socket(std::move(socket));
    error = errno;
    if (error == EADDRINUSE) {
      throw Error(
          "rank 0 can't listen on port {}, which is in use; choose another with MASTER_PORT, and check that "
          "only one process is rank 0",
          port);
    }
  }
  throw Error("rank 0 can't listen on port {}: {}", port, std::strerror(error));
}

Socket Socket::connect(const std::string& host, int port) {
  const Addresses addresses = resolve(host, port);
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    Descriptor attempt(::socket(address->ai_family, SOCK_STREAM | kFlags, 0));
    if (::connect(attempt.number(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS) continue;
    if (!has_connected(attempt)) continue;
    Socket socket(std::move(attempt));
    // When nothing listens on a local port, the kernel can give this socket that very port, and it connects to itself.
    if (socket.local_address().port != port || socket.local_address().host != socket.peer_address().host) return socket;
  }
  return {};
}

Socket Socket::accept() const { return Socket(Descriptor(accept4(descriptor(), nullptr, nullptr, kFlags))); }

Socket::Address Socket::local_address() const { return address_of(descriptor(), getsockname); }

Socket::Address Socket::peer_address() const { return address_of(descriptor(), getpeername); }

void Socket::send(std::string_view line) const {
  const std::string whole = std::string(line) + '\n';
  ::send(descriptor(), whole.data(), whole.size(), MSG_NOSIGNAL);
}

std::vector<std::string> Socket::receive() {
  std::vector<std::string> lines;
  std::array<char, kLongestLine> piece{};
  const ssize_t bytes = recv(descriptor(), piece.data(), piece.size(), 0);
  if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) return lines;
  if (bytes > 0) unfinished_.append(piece.data(), bytes);
  for (size_t end = 0; (end = unfinished_.find('\n')) != std::string::npos; unfinished_.erase(0, end + 1))
    lines.push_back(unfinished_.substr(0, end));
  if (bytes <= 0 || unfinished_.size() > kLongestLine) descriptor_ = Descriptor();
  return lines;
}

}  // namespace graft::parallel
