#include "net/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>
#include <new>
#include <utility>

#include "base/error.h"
#include "base/progress.h"
#include "net/certificates.h"

namespace graft::net {
namespace {

constexpr long kReceiveBufferBytes = 512 << 10;
constexpr int kPollMilliseconds = 200;

class StringList {
 public:
  void append(const std::string& text) {
    curl_slist* head = curl_slist_append(list_.get(), text.c_str());
    if (head == nullptr) throw std::bad_alloc();
    if (!list_) list_.reset(head);
  }
  curl_slist* get() const { return list_.get(); }

 private:
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> list_{nullptr, curl_slist_free_all};
};

void set_pem(CURL* curl, CURLoption option, std::string pem) {
  curl_blob blob{pem.data(), pem.size(), CURL_BLOB_COPY};
  if (!pem.empty() && curl_easy_setopt(curl, option, &blob) != CURLE_OK) {
    throw Error("this libcurl can't take certificates from memory; use one that is built with OpenSSL");
  }
}

// libcurl has one set of these options for the server, and another for an HTTPS proxy.
struct AuthorityOptions {
  CURLoption pem, file, folders;
};
constexpr AuthorityOptions kForServer{CURLOPT_CAINFO_BLOB, CURLOPT_CAINFO, CURLOPT_CAPATH};
constexpr AuthorityOptions kForProxy{CURLOPT_PROXY_CAINFO_BLOB, CURLOPT_PROXY_CAINFO, CURLOPT_PROXY_CAPATH};

void set_authorities(CURL* curl, const AuthorityOptions& option, const Authorities& authorities) {
  if (!authorities.pem.empty()) {
    set_pem(curl, option.pem, authorities.pem);
    curl_easy_setopt(curl, option.folders, nullptr);  // Otherwise libcurl's default folder would be trusted too.
  } else if (const std::string file = authorities.file.empty() ? system_certificates() : authorities.file;
             !file.empty()) {
    curl_easy_setopt(curl, option.file, file.c_str());
  }
  if (!authorities.folders.empty()) curl_easy_setopt(curl, option.folders, authorities.folders.c_str());
}

void set_tls(CURL* curl, const ClientOptions& options) {
  set_authorities(curl, kForServer, options.server_authorities);
  set_authorities(curl, kForProxy, options.proxy_authorities);
  set_pem(curl, CURLOPT_SSLCERT_BLOB, options.client_certificate);
  set_pem(curl, CURLOPT_SSLKEY_BLOB, options.client_key);
}

void set_proxy(CURL* curl, const ClientOptions& options, const std::string& url) {
  const std::string& proxy = options.proxy.empty() && url.starts_with("http://") ? options.http_proxy : options.proxy;
  if (!proxy.empty()) curl_easy_setopt(curl, CURLOPT_PROXY, proxy.c_str());
  if (options.bypass_proxies) curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
}

}  // namespace

// One request's easy handle, which the client's multi handle drives. libcurl keeps its address, so it can't be moved.
class Response::Transfer {
 public:
  Transfer(std::shared_ptr<void> multi, const ClientOptions& options, const Request& request)
      : multi_(std::move(multi)), idle_limit_(request.idle_seconds), is_abandoned_(request.is_abandoned) {
    if (!easy_) throw Error("libcurl can't start");
    set_url(request.url, options.tls_server_name);
    set_message(request);
    set_tls(curl(), options);
    set_proxy(curl(), options, request.url);
    curl_easy_setopt(curl(), CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl(), CURLOPT_USERAGENT, options.user_agent.c_str());
    curl_easy_setopt(curl(), CURLOPT_CONNECTTIMEOUT, static_cast<long>(options.connect_seconds));
    curl_easy_setopt(curl(), CURLOPT_TIMEOUT, static_cast<long>(request.total_seconds.value_or(0)));
    curl_easy_setopt(curl(), CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(curl(), CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl(), CURLOPT_QUICK_EXIT, 1L);  // Otherwise a timeout still waits for the name server.
    curl_easy_setopt(curl(), CURLOPT_BUFFERSIZE, kReceiveBufferBytes);
    curl_easy_setopt(curl(), CURLOPT_ERRORBUFFER, details.data());
    curl_easy_setopt(curl(), CURLOPT_WRITEFUNCTION, &Transfer::on_body);
    curl_easy_setopt(curl(), CURLOPT_WRITEDATA, this);
    curl_easy_setopt(curl(), CURLOPT_PRIVATE, this);
    if (curl_multi_add_handle(multi_.get(), curl()) != CURLM_OK) throw Error("libcurl can't start");
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { curl_multi_remove_handle(multi_.get(), curl()); }

  CURL* curl() const { return easy_.get(); }

  int status() const {
    long code = 0;
    curl_easy_getinfo(curl(), CURLINFO_RESPONSE_CODE, &code);
    return static_cast<int>(code);
  }

  // Waits briefly for the network, and lets libcurl do whatever work is ready.
  void advance() {
    // The clock restarts here, and not when the bytes arrive, so that the caller's work on them isn't idle time.
    if (std::exchange(made_progress_, false)) idle_time_ = {};
    int count = 0;
    curl_multi_poll(multi_.get(), nullptr, 0, kPollMilliseconds, nullptr);
    if (curl_multi_perform(multi_.get(), &count) != CURLM_OK) result = CURLE_FAILED_INIT;
    while (const CURLMsg* done = curl_multi_info_read(multi_.get(), &count)) {
      char* owner = nullptr;  // It may be another response of the same client.
      curl_easy_getinfo(done->easy_handle, CURLINFO_PRIVATE, &owner);
      reinterpret_cast<Transfer*>(owner)->result = done->data.result;
    }
    // libcurl's own low-speed limit averages over several seconds, so it would notice a stall late.
    const bool has_stalled = !made_progress_ && idle_limit_ && idle_time_.seconds() > *idle_limit_;
    if (!result && (has_stalled || (is_abandoned_ && is_abandoned_()))) {
      result = CURLE_OPERATION_TIMEDOUT;
      curl_multi_remove_handle(multi_.get(), curl());
    }
  }

  std::optional<CURLcode> result;  // It is set once the transfer has ended.
  std::string unread;
  std::string last_read;
  std::array<char, CURL_ERROR_SIZE> details{};

 private:
  // libcurl verifies the certificate against the URL's host. So `tls_server_name` goes into the URL, and the connection
  // is routed to the real host.
  void set_url(std::string url, const std::string& tls_server_name) {
    if (!tls_server_name.empty()) {
      const size_t start = url.find("//") + 2;
      const size_t size = url.find('/', start) - start;
      const std::string host = url.substr(start, size);
      const bool has_port = host.find(':') != std::string::npos && !host.ends_with(']');
      routes_.append(fmt::format("::{}{}", host, has_port ? "" : ":443"));
      curl_easy_setopt(curl(), CURLOPT_CONNECT_TO, routes_.get());
      url.replace(start, size, tls_server_name);
    }
    curl_easy_setopt(curl(), CURLOPT_URL, url.c_str());
  }

  void set_message(const Request& request) {
    curl_easy_setopt(curl(), CURLOPT_CUSTOMREQUEST, request.method.c_str());
    for (const std::string& header : request.headers) headers_.append(header);
    if (!request.bearer_token.empty()) headers_.append("Authorization: Bearer " + request.bearer_token);
    headers_.append("Expect:");  // This stops libcurl from waiting for a 100 Continue before it sends a large body.
    curl_easy_setopt(curl(), CURLOPT_HTTPHEADER, headers_.get());
    if (request.first_byte > 0) curl_easy_setopt(curl(), CURLOPT_RANGE, fmt::format("{}-", request.first_byte).c_str());
    if (!request.body.empty()) {
      curl_easy_setopt(curl(), CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
      curl_easy_setopt(curl(), CURLOPT_COPYPOSTFIELDS, request.body.data());
    }
  }

  // An exception must not pass through libcurl's C frames.
  static size_t on_body(char* bytes, size_t /*one*/, size_t size, void* self) noexcept try {
    auto& transfer = *static_cast<Transfer*>(self);
    transfer.unread.append(bytes, size);
    const int status = transfer.status();
    transfer.made_progress_ |= status == 200 || status == 206;
    return size;
  } catch (const std::exception&) {
    return CURL_WRITEFUNC_ERROR;
  }

  std::shared_ptr<void> multi_;
  StringList headers_;
  StringList routes_;
  std::optional<double> idle_limit_;
  std::function<bool()> is_abandoned_;
  Stopwatch idle_time_;
  bool made_progress_ = false;
  // This is the last member, so that it is destroyed before the lists and buffers that it points to.
  std::unique_ptr<CURL, void (*)(CURL*)> easy_{curl_easy_init(), curl_easy_cleanup};
};

Response::Response(std::unique_ptr<Transfer> transfer) : transfer_(std::move(transfer)) {}
Response::Response(Response&& other) noexcept = default;
Response& Response::operator=(Response&& other) noexcept = default;
Response::~Response() = default;

std::optional<std::string_view> Response::read() {
  Transfer& transfer = *transfer_;
  if (transfer.unread.empty() && !transfer.result) transfer.advance();
  if (transfer.unread.empty() && transfer.result) return std::nullopt;
  transfer.last_read.clear();
  std::swap(transfer.last_read, transfer.unread);  // Swapping reuses both buffers for the whole of a download.
  return transfer.last_read;
}

const std::string& Response::read_all() {
  while (!transfer_->result) transfer_->advance();
  return transfer_->unread;
}

void Response::discard_body() {
  while (read()) continue;
}

int Response::status() const { return transfer_->status(); }

std::string Response::header(const char* name) const {
  std::string values;
  curl_header* found = nullptr;
  for (size_t i = 0; curl_easy_header(transfer_->curl(), name, i, CURLH_HEADER, -1, &found) == CURLHE_OK; ++i) {
    values += fmt::format("{}{}", i == 0 ? "" : ", ", found->value);
  }
  return values;
}

// CURLINFO_RETRY_AFTER won't do: it is 0 both for a missing header and for one that asks for no wait.
std::optional<int64_t> Response::retry_after_seconds() const {
  const std::string value = header("Retry-After");
  int64_t seconds = 0;
  const bool is_number = std::from_chars(value.data(), value.data() + value.size(), seconds).ec == std::errc();
  if (is_number && seconds >= 0) return seconds;
  const std::time_t date = curl_getdate(value.c_str(), nullptr);
  if (date <= 0) return std::nullopt;
  return std::max<int64_t>(0, date - std::time(nullptr));
}

bool Response::used_proxy() const {
  long used = 0;
#if CURL_AT_LEAST_VERSION(8, 7, 0)
  curl_easy_getinfo(transfer_->curl(), CURLINFO_USED_PROXY, &used);
#endif
  return used != 0;
}

Failure Response::failure() const {
  switch (transfer_->result.value_or(CURLE_OK)) {
    case CURLE_OK:
      return Failure::kNone;
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
      return Failure::kBadUrl;
    case CURLE_COULDNT_CONNECT:
      return Failure::kNoConnection;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return Failure::kUntrusted;
    case CURLE_OPERATION_TIMEDOUT:
      return Failure::kTimeout;
    case CURLE_GOT_NOTHING:
    case CURLE_RECV_ERROR:
    case CURLE_SEND_ERROR:
    case CURLE_PARTIAL_FILE:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
      return Failure::kInterrupted;
    default:
      return Failure::kOther;
  }
}

std::string Response::failure_summary() const { return curl_easy_strerror(transfer_->result.value_or(CURLE_OK)); }

std::string Response::failure_details() const {
  return transfer_->details[0] == '\0' ? failure_summary() : transfer_->details.data();
}

HttpClient::HttpClient(ClientOptions options) : options_(std::move(options)) {
  // Unlike curl_easy_init, curl_multi_init doesn't initialise libcurl.
  static const CURLcode kInitialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURLM* multi = kInitialized == CURLE_OK ? curl_multi_init() : nullptr;
  if (multi == nullptr) throw Error("libcurl can't start");
  connections_ = std::shared_ptr<void>(multi, curl_multi_cleanup);
#if CURL_AT_LEAST_VERSION(8, 20, 0)
  curl_multi_setopt(multi, CURLMOPT_QUICK_EXIT, 1L);  // From this version on, the multi handle owns the DNS threads.
#endif
}

Response HttpClient::send(const Request& request) {
  auto transfer = std::make_unique<Response::Transfer>(connections_, options_, request);
  // A stream, such as a followed log, may send its 200 long before its first byte.
  while (!transfer->result && transfer->status() != 200 && transfer->unread.empty()) transfer->advance();
  return Response(std::move(transfer));
}

}  // namespace graft::net
