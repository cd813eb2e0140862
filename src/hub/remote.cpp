#include "hub/remote.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <set>
#include <thread>

#include "base/log.h"
#include "base/progress.h"
#include "hub/hub.h"
#include "hub/partial_blob.h"
#include "net/url.h"

namespace graft::hub {
namespace {

using Fault = Reply::Fault;

constexpr std::string_view kRenewToken = "set HF_TOKEN to a valid one, or unset it and run `hf auth login`";
constexpr int kApiRetries = 4;
constexpr int kDownloadRetries = 7;
constexpr double kFirstRetrySeconds = 0.25;
constexpr double kLongestRetrySeconds = 300;  // The window of the hub's rate limits.
constexpr double kSecondsBeforeFallback = 2;
constexpr size_t kLargestDocument = 64 << 20;
constexpr size_t kMostPages = 10'000;
constexpr int64_t kSmallestFileWithProgress = 8 << 20;

bool is_transient(const Reply& reply) {
  if (reply.fault != Fault::kNone) return reply.fault != Fault::kPermanent;
  const bool expired_link = reply.status == 403 && !reply.from_endpoint;
  return reply.status == 408 || reply.status == 429 || reply.status >= 500 || expired_link;
}

// The hub answers 401 for a missing or private repository too, and only its message tells the two apart.
std::string_view token_fault_of(const Reply& reply) {
  if (reply.error_message.find("expired") != std::string::npos) return "has expired";
  return reply.error_message.starts_with("Invalid credentials") ? "is invalid or has expired" : "";
}

// Sleeps as long as the server asked, or else with exponential backoff. Returns false if there should be no retry.
bool wait_to_retry(const Reply& reply, int retries_made, int retries_allowed, std::string_view label) {
  const double seconds = reply.retry_after.value_or(std::ldexp(kFirstRetrySeconds, retries_made));
  if (!is_transient(reply) || retries_made >= retries_allowed || seconds > kLongestRetrySeconds) return false;
  if (seconds >= 1) log::info("{}: {}; trying again in {:.0f} s", label, reply.cause, seconds);
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  return true;
}

}  // namespace

Remote::Remote(const Settings& settings, Address address, bool has_fallback)
    : settings_(settings), address_(std::move(address)), session_(settings), has_fallback_(has_fallback) {}

std::string Remote::commit() {
  const auto commit = parse_commit(get_document(api_url("revision", address_.revision) + "?expand=sha").text);
  if (!commit) fail_as_not_a_hub();
  return *commit;
}

Listing Remote::listing(const std::string& commit) {
  Listing listing;
  std::set<std::string> visited;
  for (std::string url = api_url("tree", commit) + "?recursive=true&expand=false"; !url.empty();) {
    if (!visited.insert(url).second || visited.size() > kMostPages) fail_as_not_a_hub();
    const Document document = get_document(url);
    auto page = parse_listing_page(document.text);
    if (!page) fail_as_not_a_hub();
    listing.merge(*page);
    url = document.next_page;
  }
  for (const auto& [path, entry] : listing) {
    if (entry.blob().starts_with('*')) fail_as_gated();  // Hashes are masked for those without access.
    if (!is_sound(path, entry)) {
      throw Error("{}: the hub lists an unsafe path or hash for {:?}, so nothing was fetched", address_.uri(), path);
    }
  }
  return listing;
}

void Remote::download(const std::string& commit, const std::string& path, const Entry& entry, const fs::path& blob) {
  const std::string url =
      fmt::format("{}/{}{}/resolve/{}/{}", settings_.endpoint, address_.kind == RepoKind::kDataset ? "datasets/" : "",
                  address_.name, commit, net::percent_encode_path(path));
  if (try_download(url, path, entry, blob)) return;
  log::warn("{}: arrived damaged; fetching it again", path);
  if (try_download(url, path, entry, blob)) return;
  throw Error("{}: {} arrived twice with the wrong size or hash. Check any proxy or mirror on the way to {}",
              address_.uri(), path, session_.endpoint_origin());
}

// Returns false if the file has the wrong size or hash.
bool Remote::try_download(const std::string& url, const std::string& path, const Entry& entry, const fs::path& blob) {
  PartialBlob partial(blob, entry);
  std::optional<Progress> progress;
  if (entry.size >= kSmallestFileWithProgress) {
    progress.emplace(path, entry.size, Progress::Unit::kBytes, partial.size());
  }

  bool out_of_range = false;
  const auto receive = [&](int64_t offset, std::string_view bytes) {
    if (offset == 0) partial.rewind();  // The server may ignore the range.
    out_of_range = offset != partial.size() || offset + std::ssize(bytes) > entry.size;
    if (out_of_range) return false;
    partial.write(bytes);
    if (progress) progress->update(partial.size());
    return true;
  };

  int retries = 0;
  int64_t furthest = partial.size();
  while (partial.size() < entry.size) {
    const Reply reply = get({url, settings_.download_timeout_seconds, partial.size(), receive});
    if (reply.ok() || out_of_range || reply.status == 416 || partial.size() == entry.size) break;
    if (partial.size() > furthest) retries = 0;  // Only retries that make no progress count against the limit.
    furthest = std::max(furthest, partial.size());
    if (!wait_to_retry(reply, retries++, kDownloadRetries, path)) fail(reply);
  }
  return partial.finish();
}

// The hub refuses a bad token even for a public repository, which needs none.
Reply Remote::get(const Request& request) {
  Reply reply = session_.get(request);
  if (reply.status != 401 || !reply.from_endpoint || settings_.token.empty() || is_token_refused_) return reply;
  is_token_refused_ = true;
  token_fault_ = token_fault_of(reply);
  session_.forget_token();
  reply = session_.get(request);
  if (reply.ok()) {
    log::warn("{}: your token {}, so this public repository is read without it; {}", address_.uri(),
              token_fault_.empty() ? "was refused" : token_fault_, kRenewToken);
  }
  return reply;
}

Remote::Document Remote::get_document(const std::string& url) {
  const bool fail_fast = has_fallback_ && !has_answered_;
  const double seconds =
      fail_fast ? std::min(settings_.api_timeout_seconds, kSecondsBeforeFallback) : settings_.api_timeout_seconds;
  for (int retries = 0;; ++retries) {
    std::string text;
    const Reply reply = get({url, seconds, 0, [&](int64_t /*offset*/, std::string_view bytes) {
                               return text.append(bytes).size() <= kLargestDocument;
                             }});
    has_answered_ |= reply.status != 0;
    if (reply.ok()) return {std::move(text), reply.next_page};
    // If the hub has never answered, there is most likely no network, and the user should be told soon.
    const int retries_if_never_answered = fail_fast || reply.fault == Fault::kTimeout ? 0 : 2;
    const int allowed = has_answered_ && !fail_fast ? kApiRetries : retries_if_never_answered;
    if (!wait_to_retry(reply, retries, allowed, address_.uri())) fail(reply);
  }
}

std::string Remote::api_url(std::string_view resource, const std::string& revision) const {
  return fmt::format("{}/api/{}/{}/{}/{}", settings_.endpoint, address_.kind_in_urls(), address_.name, resource,
                     net::percent_encode(revision));
}

void Remote::fail(const Reply& reply) const {
  const std::string& hub = session_.endpoint_origin();
  if (reply.error_code == "GatedRepo") fail_as_gated();
  if (reply.error_code == "RevisionNotFound") {
    throw InputError("{}: there is no branch, tag or commit \"{}\". Name another, or leave it out for the newest",
                     address_.uri(), address_.revision);
  }
  const bool refused = reply.status == 401 || reply.status == 403 || reply.status == 404;
  if (refused && reply.fault == Fault::kNone && reply.from_endpoint && reply.error_code != "EntryNotFound") {
    if (!token_fault_.empty()) {
      throw BadToken("{}: {} says that your token {}, and shows no such repository without it; {}", address_.uri(), hub,
                     token_fault_, kRenewToken);
    }
    throw NotFound("{}: {} shows no such {} ({}). Check the name{}; if it is private, {}", address_.uri(), hub,
                   address_.kind == RepoKind::kModel ? "model" : "data set", reply.cause,
                   address_.revision == "main" ? "" : " and the revision",
                   settings_.token.empty() ? "set HF_TOKEN" : "check that your token is valid and may read it");
  }
  if (reply.status == 429) {
    throw Unreachable("{}: {} is limiting requests ({}). Try again later{}", address_.uri(), hub, reply.cause,
                      settings_.token.empty() ? ", or set HF_TOKEN for a higher limit" : "");
  }
  throw Unreachable("{}: can't be fetched from {} ({}). Check the network and try again", address_.uri(), hub,
                    reply.cause);
}

void Remote::fail_as_gated() const {
  if (!token_fault_.empty()) {
    throw Denied("{}: is gated, and your token {}; {}", address_.uri(), token_fault_, kRenewToken);
  }
  throw Denied("{}: is gated. Ask for access at {}/{}{}, and {}", address_.uri(), session_.endpoint_origin(),
               address_.kind == RepoKind::kDataset ? "datasets/" : "", address_.name,
               settings_.token.empty() ? "set HF_TOKEN" : "check that your token may read gated repositories");
}

void Remote::fail_as_not_a_hub() const {
  throw Unreachable("{}: {} doesn't answer as a hub does. Check HF_ENDPOINT, and any proxy or sign-in page on the way",
                    address_.uri(), session_.endpoint_origin());
}

}  // namespace graft::hub
