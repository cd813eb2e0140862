// URLs, base64, and the parts of the HTTP client that need no TLS. The tests of the hub, of Kubernetes and of status
// reports cover TLS, proxies and retries.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cctype>
#include <functional>
#include <thread>

#include "net/base64.h"
#include "net/http_client.h"
#include "net/url.h"

namespace graft::net {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

TEST(Base64, DecodesEachLengthOfPadding) {
  EXPECT_EQ(decode_base64(""), "");
  EXPECT_EQ(decode_base64("QQ=="), "A");
  EXPECT_EQ(decode_base64("QUI="), "AB");
  EXPECT_EQ(decode_base64("QUJD"), "ABC");
  EXPECT_EQ(decode_base64("+/8AAA=="), std::string("\xFB\xFF\0\0", 4));
}

TEST(Base64, RefusesEverythingOutsideTheAlphabet) {
  for (const char* text : {"QQ", "QQ=A", "=QUJ", "Q===", "====", "QQ==QQ==", "QUJD----", "    QUJD", "QUJD\r\n\r\n"}) {
    EXPECT_EQ(decode_base64(text), std::nullopt) << text;
  }
  for (int byte = 0; byte < 256; ++byte) {
    const bool is_digit = (byte < 128 && std::isalnum(byte) != 0) || byte == '+' || byte == '/';
    for (size_t at = 0; at < 8; ++at) {
      std::string text = "QUJDQUJD";
      text[at] = static_cast<char>(byte);
      EXPECT_EQ(decode_base64(text).has_value(), is_digit || (byte == '=' && at == 7)) << byte << " at " << at;
    }
  }
}

TEST(Url, IsPercentEncoded) {
  EXPECT_EQ(percent_encode(std::string_view("unterminated").substr(0, 0)), "");
  EXPECT_EQ(percent_encode("refs/pr/1 a=é-._~"), "refs%2Fpr%2F1%20a%3D%C3%A9-._~");
  EXPECT_EQ(percent_encode_path("a b//100%2F?/"), "a%20b//100%252F%3F/");
}

TEST(Url, HasAnOriginAndResolvesLinks) {
  EXPECT_EQ(origin_of("https://me:secret@a.invalid:443/x?y"), "https://a.invalid");
  EXPECT_EQ(origin_of("http://a.invalid:443/x"), "http://a.invalid:443");
  EXPECT_EQ(origin_of("no url"), "");
  EXPECT_EQ(resolve_link("https://a.invalid/x/y?z", "../w?page=2"), "https://a.invalid/w?page=2");
  EXPECT_EQ(resolve_link("https://a.invalid/x", "http://b.invalid/"), "http://b.invalid/");
  EXPECT_EQ(resolve_link("https://a.invalid/x", "http://[broken/"), "");
}

// The server's end of a connection.
struct Peer {
  int socket;

  // Reads until `end` has arrived, or the client has closed the connection.
  std::string read_until(std::string_view end = "\r\n\r\n") const {
    std::string text;
    for (char letter = 0; !text.ends_with(end) && recv(socket, &letter, 1, 0) == 1;) text += letter;
    return text;
  }
  bool write(std::string_view bytes) const { return send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL) > 0; }
};

// Accepts one connection on the loopback interface, and runs a script on it.
class ScriptedServer {
 public:
  explicit ScriptedServer(const std::function<void(Peer)>& script) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    EXPECT_EQ(bind(listener_, reinterpret_cast<sockaddr*>(&address), size), 0);
    EXPECT_EQ(listen(listener_, 1), 0);
    getsockname(listener_, reinterpret_cast<sockaddr*>(&address), &size);
    url = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port)) + "/";
    thread_ = std::thread([this, script] {
      const int connection = accept(listener_, nullptr, nullptr);
      shutdown(listener_, SHUT_RDWR);
      script({connection});
      close(connection);
    });
  }
  ~ScriptedServer() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
  }

  std::string url;

 private:
  int listener_ = socket(AF_INET, SOCK_STREAM, 0);
  std::thread thread_;
};

HttpClient direct_client() { return HttpClient({.bypass_proxies = true}); }

TEST(HttpClient, ReusesItsConnectionAndCarriesNothingOverToTheNextRequest) {
  const ScriptedServer server([](Peer peer) {
    const std::string first = peer.read_until("<end>");
    EXPECT_THAT(first, StartsWith("POST / "));
    EXPECT_THAT(first, HasSubstr("Authorization: Bearer secret\r\n"));
    EXPECT_THAT(first, HasSubstr(std::string("\r\n\r\na\0b<end>", 12)));
    peer.write("HTTP/1.1 307 Moved\r\nLocation: /b\r\nRetry-After: 0\r\nX: 1\r\nX: 2\r\nContent-Length: 2\r\n\r\nno");
    const std::string second = peer.read_until();
    EXPECT_THAT(second, StartsWith("GET /c "));
    EXPECT_THAT(second, HasSubstr("Range: bytes=5-\r\n"));
    EXPECT_THAT(second, ::testing::Not(HasSubstr("secret")));
    peer.write("HTTP/1.1 206 Part\r\nContent-Length: 3\r\n\r\nyes");
  });
  HttpClient client = direct_client();
  Response moved =
      client.send({.method = "POST", .url = server.url, .bearer_token = "secret", .body = std::string("a\0b<end>", 8)});
  moved.discard_body();
  EXPECT_EQ(moved.status(), 307);
  EXPECT_EQ(moved.header("x"), "1, 2");
  EXPECT_EQ(moved.retry_after_seconds(), 0);

  Response part = client.send({.url = server.url + "c", .first_byte = 5});
  EXPECT_EQ(part.read_all(), "yes");
  EXPECT_EQ(part.retry_after_seconds(), std::nullopt);
  EXPECT_EQ(part.failure(), Failure::kNone);
}

TEST(HttpClient, GivesTheBytesThatArrivedBeforeABreak) {
  const ScriptedServer server([](Peer peer) {
    peer.read_until();
    peer.write("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart");
  });
  Response response = direct_client().send({.url = server.url});
  std::string body;
  while (const auto bytes = response.read()) body += *bytes;
  EXPECT_EQ(body, "part");
  EXPECT_EQ(response.failure(), Failure::kInterrupted);
  EXPECT_EQ(direct_client().send({.url = server.url}).failure(), Failure::kNoConnection);
}

TEST(HttpClient, ASilentStreamCanBeCancelled) {
  const ScriptedServer server([](Peer peer) {
    peer.read_until();
    peer.write("HTTP/1.1 200 OK\r\n\r\n");
    EXPECT_EQ(peer.read_until(), "");  // This returns when the client closes the connection.
  });
  Response response = direct_client().send({.url = server.url});
  EXPECT_EQ(response.read(), "");
}

TEST(HttpClient, AnEndlessErrorPageTimesOut) {
  const ScriptedServer server([](Peer peer) {
    peer.read_until();
    peer.write("HTTP/1.1 500 Broken\r\n\r\n");
    while (peer.write("more")) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  });
  Response response = direct_client().send({.url = server.url, .idle_seconds = 0.2});
  response.discard_body();
  EXPECT_EQ(response.failure(), Failure::kTimeout);
}

TEST(HttpClient, ReadsOnlyHttp) {
  EXPECT_EQ(direct_client().send({.url = "file:///dev/null"}).failure(), Failure::kBadUrl);
}

}  // namespace
}  // namespace graft::net
