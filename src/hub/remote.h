// One repository on the hub: its API requests and downloads, their retries, and the messages for its errors.
#pragma once

#include <string>

#include "base/error.h"
#include "hub/address.h"
#include "hub/listing.h"
#include "hub/session.h"

namespace graft::hub {

// The repository is missing, private or gated. The hub gives the same answer for a missing and a private one.
class Denied : public InputError {
 public:
  using InputError::InputError;
};

class NotFound : public Denied {
 public:
  using Denied::Denied;
};

// The hub refused the token, and shows no such repository without it.
class BadToken : public NotFound {
 public:
  using NotFound::NotFound;
};

class Remote {
 public:
  // `has_fallback` says that a cached copy exists. The first request then has a short timeout and is not retried.
  Remote(const Settings& settings, Address address, bool has_fallback);

  std::string commit();
  Listing listing(const std::string& commit);
  void download(const std::string& commit, const std::string& path, const Entry& entry, const fs::path& blob);

 private:
  struct Document {
    std::string text;
    std::string next_page;
  };

  Reply get(const Request& request);
  Document get_document(const std::string& url);
  bool try_download(const std::string& url, const std::string& path, const Entry& entry, const fs::path& blob);
  std::string api_url(std::string_view resource, const std::string& revision) const;
  [[noreturn]] void fail(const Reply& reply) const;
  [[noreturn]] void fail_as_gated() const;
  [[noreturn]] void fail_as_not_a_hub() const;

  Settings settings_;
  Address address_;
  Session session_;
  bool has_fallback_;
  bool has_answered_ = false;
  // This is set once the hub has answered 401 to the token. `token_fault_` is empty unless the hub's message also said
  // that the token is invalid or expired.
  bool is_token_refused_ = false;
  std::string_view token_fault_;
};

}  // namespace graft::hub
