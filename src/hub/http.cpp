#include "hub/http.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <ctime>
#include <exception>

#include "base/certificates.h"
#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"

namespace graft::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kConnectSeconds = 8;
constexpr long kBufferBytes = 512 << 10;

class Url {
 public:
  explicit Url(const std::string& text) { follow(text); }

  // `link` may be relative.
  void follow(const std::string& link) {
    valid_ = curl_url_set(url_.get(), CURLUPART_URL, link.c_str(), 0) == CURLUE_OK;
  }
  std::string text() const { return part(CURLUPART_URL); }
  std::string origin() const {
    if (!valid_) return {};
    const std::string port = part(CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
    return fmt::format("{}://{}{}{}", part(CURLUPART_SCHEME), part(CURLUPART_HOST), port.empty() ? "" : ":", port);
  }

 private:
  std::string part(CURLUPart which, unsigned flags = 0) const {
    char* value = nullptr;
    if (!valid_ || curl_url_get(url_.get(), which, &value, flags) != CURLUE_OK) return {};
    return std::unique_ptr<char, void (*)(void*)>(value, curl_free).get();
  }

  std::unique_ptr<CURLU, void (*)(CURLU*)> url_{curl_url(), curl_url_cleanup};
  bool valid_ = false;
};

int status_of(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

// Repeats of a header are joined by commas.
std::string header(CURL* curl, const char* name) {
  std::string value;
  curl_header* found = nullptr;
  for (size_t i = 0; curl_easy_header(curl, name, i, CURLH_HEADER, -1, &found) == CURLHE_OK; ++i) {
    value += fmt::format("{}{}", i == 0 ? "" : ", ", found->value);
  }
  return value;
}

std::optional<int64_t> number_after(std::string_view text, std::string_view prefix) {
  const size_t start = text.find(prefix);
  if (start == std::string_view::npos) return std::nullopt;
  int64_t number = 0;
  const auto parsed = std::from_chars(text.data() + start + prefix.size(), text.data() + text.size(), number);
  return parsed.ec == std::errc() && number >= 0 ? std::optional(number) : std::nullopt;
}

// Retry-After holds seconds or a date. The hub's own limiter writes `RateLimit: "api";r=0;t=55`.
std::optional<double> retry_after(CURL* curl) {
  const std::string value = header(curl, "Retry-After");
  if (const auto seconds = number_after(value, "")) return *seconds;
  if (const time_t date = curl_getdate(value.c_str(), nullptr); date > 0) {
    return std::max(0.0, std::difftime(date, std::time(nullptr)));
  }
  if (status_of(curl) == 429) return number_after(header(curl, "RateLimit"), ";t=");
  return std::nullopt;
}

// From `<URL>; rel="prev", <URL>; rel="next"`.
std::optional<std::string> next_link(const std::string& links) {
  const size_t relation = std::min(links.find("rel=\"next\""), links.find("rel=next"));
  if (relation == std::string::npos) return std::nullopt;
  const size_t start = links.rfind('<', relation) + 1;
  return links.substr(start, links.find('>', start) - start);
}

void describe_fault(CURLcode code, Reply& reply) {
  reply.cause = curl_easy_strerror(code);
  switch (code) {
    case CURLE_ABORTED_BY_CALLBACK:
    case CURLE_OPERATION_TIMEDOUT:
      reply.fault = Reply::Fault::kSilence;
      reply.cause = "timed out";
      break;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      reply.fault = Reply::Fault::kLasting;
      reply.cause = "its certificate isn't trusted; SSL_CERT_FILE names the authorities to trust";
      break;
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
      reply.fault = Reply::Fault::kLasting;
      break;
    default:
      reply.fault = Reply::Fault::kConnection;
  }
}

// What libcurl's callbacks share during one request. An exception must not pass through its C frames.
struct Transfer {
  CURL* curl;
  const Request& request;
  std::optional<int64_t> offset;
  Stopwatch silence;
  std::exception_ptr exception;

  static size_t on_body(char* data, size_t /*one*/, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    try {
      return transfer.take({data, size}) ? size : CURL_WRITEFUNC_ERROR;
    } catch (...) {
      transfer.exception = std::current_exception();
      return CURL_WRITEFUNC_ERROR;
    }
  }

  // libcurl's own low-speed limit averages over several seconds, so it notices a stall late.
  static int on_tick(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    const auto& transfer = *static_cast<Transfer*>(self);
    return transfer.silence.seconds() > transfer.request.silence_seconds ? 1 : 0;
  }

  bool take(std::string_view bytes) {
    const int status = status_of(curl);
    if (status != 200 && status != 206) return true;
    if (!offset) offset = status == 200 ? 0 : number_after(header(curl, "Content-Range"), "bytes ");
    if (!offset || !request.receive(*offset, bytes)) return false;
    *offset += std::ssize(bytes);
    silence = {};
    return true;
  }
};

}  // namespace

Http::Http(Settings settings)
    : settings_(std::move(settings)),
      origin_(Url(settings_.endpoint).origin()),
      curl_(curl_easy_init(), curl_easy_cleanup) {
  if (origin_.empty()) throw InputError("HF_ENDPOINT: is not a URL, such as https://huggingface.co");
  CURL* curl = curl_.get();
  if (curl == nullptr) throw Error("libcurl can't start");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "graft/" GRAFT_VERSION);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);  // Or a time-out still waits for the name server.
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Transfer::on_body);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &Transfer::on_tick);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  trust_certificates();
}

// Tools disagree on which variable wins, so all of them count.
void Http::trust_certificates() {
  std::string bundle;
  std::string folders;
  for (const fs::path& path : settings_.certificates) {
    if (access(path.c_str(), R_OK) != 0) {
      log::warn("{}: these certificates can't be read, and are left out", path.string());
    } else if (fs::is_directory(path)) {
      folders += (folders.empty() ? "" : ":") + path.string();
    } else {
      bundle += read_file(path) + "\n";
    }
  }
  if (const std::string file = system_certificates(); bundle.empty() && !file.empty()) bundle = read_file(file);
  curl_blob blob{bundle.data(), bundle.size(), CURL_BLOB_COPY};
  for (const CURLoption option : {CURLOPT_CAINFO_BLOB, CURLOPT_PROXY_CAINFO_BLOB}) {
    if (!bundle.empty()) curl_easy_setopt(curl_.get(), option, &blob);
  }
  for (const CURLoption option : {CURLOPT_CAPATH, CURLOPT_PROXY_CAPATH}) {
    if (!folders.empty()) curl_easy_setopt(curl_.get(), option, folders.c_str());
  }
}

Reply Http::get(const Request& request) {
  Url url(request.url);
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    Reply reply = get_once(url.text(), request);
    if (reply.fault != Reply::Fault::kNone) return reply;
    if (const std::string location = header(curl_.get(), "Location"); reply.status / 100 == 3 && !location.empty()) {
      url.follow(location);
      continue;
    }
    if (const auto link = next_link(header(curl_.get(), "Link"))) {
      url.follow(*link);
      reply.next_page = url.text();
      // Going on without it would pass a part of a listing off as the whole.
      if (reply.next_page.empty()) return {.fault = Reply::Fault::kLasting, .cause = "a broken link to the next page"};
    }
    return reply;
  }
  return {.fault = Reply::Fault::kLasting, .cause = "too many redirects"};
}

Reply Http::get_once(const std::string& url, const Request& request) {
  CURL* curl = curl_.get();
  const std::string origin = Url(url).origin();
  Reply reply{.from_endpoint = origin == origin_};

  const bool with_token = reply.from_endpoint && !settings_.token.empty();
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      with_token ? curl_slist_append(nullptr, ("Authorization: Bearer " + settings_.token).c_str()) : nullptr,
      curl_slist_free_all);
  const std::string range = fmt::format("{}-", request.first_byte);
  const bool with_http_proxy = url.starts_with("http://") && !settings_.http_proxy.empty();
  Transfer transfer{curl, request};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_RANGE, request.first_byte > 0 ? range.c_str() : nullptr);
  curl_easy_setopt(curl, CURLOPT_PROXY, with_http_proxy ? settings_.http_proxy.c_str() : nullptr);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  const CURLcode code = curl_easy_perform(curl);
  if (transfer.exception) std::rethrow_exception(transfer.exception);

  reply.status = status_of(curl);
  if (code == CURLE_OK) {
    reply.cause = fmt::format("HTTP {}", reply.status);
    reply.error_code = header(curl, "X-Error-Code");
    reply.error_message = header(curl, "X-Error-Message");
    reply.retry_after = retry_after(curl);
  } else {
    describe_fault(code, reply);
  }
  long proxied = 0;
  curl_easy_getinfo(curl, CURLINFO_USED_PROXY, &proxied);
  if (!reply.from_endpoint) reply.cause += ", at " + origin;
  if (proxied != 0) reply.cause += ", through a proxy";
  return reply;
}

std::string percent_encoded(std::string_view text, bool keep_slashes) {
  const std::string_view kept = keep_slashes ? "-._~/" : "-._~";
  std::string encoded;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = (byte < 128 && std::isalnum(byte) != 0) || kept.find(c) != std::string_view::npos;
    encoded += plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

}  // namespace graft::hub
