#include "hub/bucket.h"

#include <arrow/buffer.h>
#include <arrow/filesystem/s3fs.h>
#include <arrow/util/key_value_metadata.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/sts/STSClient.h>
#include <aws/sts/model/AssumeRoleRequest.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <future>

#include "base/progress.h"
#include "hub/hub.h"

namespace graft::hub {
namespace {

constexpr double kBucketConnectSeconds = 8;
constexpr double kStallSeconds = 30;
constexpr const char* kRoleSession = "graft";

// The AWS library can start only once in a process.
void start_library(const S3Settings& settings) {
  auto options = arrow::fs::S3GlobalOptions::Defaults();
  options.install_sigpipe_handler = true;
  if (options.log_level == arrow::fs::S3LogLevel::Fatal) options.log_level = arrow::fs::S3LogLevel::Off;
  // The look-up of a bucket's region takes no options of its own, so the CA bundle is also set globally.
  static const arrow::Status kStarted =
      arrow::fs::Initialize({.tls_ca_file_path = settings.certificates}) & InitializeS3(options);
  if (!kStarted.ok()) throw Error("S3 can't start: {}", kStarted.message());
}

// FinalizeS3 uses statics that Arrow creates with its first client. Exit handlers and destructors run in reverse order,
// so this must be called after that client has been made.
void stop_library_at_exit() {
  [[maybe_unused]] static const int kOnce = std::atexit([] { static_cast<void>(arrow::fs::FinalizeS3()); });
}

// A request is retried four times, after 0.25, 0.5, 1 and 2 seconds.
struct Retries : arrow::fs::S3RetryStrategy {
  bool ShouldRetry(const AWSErrorDetail& error, int64_t made) override { return error.should_retry && made < 4; }
  int64_t CalculateDelayBeforeNextRetry(const AWSErrorDetail& /*error*/, int64_t made) override { return 250 << made; }
};

// Arrow's default STS client would connect to AWS, whatever the AWS_ENDPOINT_URL variables say.
std::shared_ptr<Aws::STS::STSClient> sts_client(const S3Settings& settings) {
  Aws::STS::STSClientConfiguration config;
  config.endpointOverride = settings.sts_endpoint;
  if (!settings.region.empty()) config.region = settings.region;
  config.caFile = settings.certificates;
  config.connectTimeoutMs = static_cast<long>(kBucketConnectSeconds * 1000);
  config.requestTimeoutMs = static_cast<long>(kStallSeconds * 1000);
  config.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(4, 250);
  return std::make_shared<Aws::STS::STSClient>(config);
}

// The AWS library silently continues without credentials if it can't assume a role, so the role is tried here first.
void check_role(const Aws::STS::STSClient& service, const S3Settings& settings, const std::string& role) {
  const auto outcome =
      service.AssumeRole(Aws::STS::Model::AssumeRoleRequest().WithRoleArn(role).WithRoleSessionName(kRoleSession));
  if (outcome.IsSuccess()) return;
  const auto& error = outcome.GetError();
  const std::string problem =
      fmt::format("the role {} can't be assumed at {} ({})", role,
                  settings.sts_endpoint.empty() ? "AWS" : settings.sts_endpoint, error.GetMessage());
  if (error.ShouldRetry()) throw Unreachable("{}. Check the network, and AWS_ENDPOINT_URL_STS", problem);
  throw InputError("{}. Check its name, and that your keys may assume it", problem);
}

// Arrow gives an error's kind only as text: "When listing ...: AWS Error ACCESS_DENIED during ListObjectsV2 ...".
std::string cause_in(const std::string& message) {
  const size_t start = message.rfind("AWS Error ");
  std::string cause = start == std::string::npos ? message : message.substr(start);
  while (cause.ends_with('.')) cause.pop_back();
  return cause;
}

bool is_refusal(const std::string& cause) {
  return std::ranges::any_of(std::initializer_list{"ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH",
                                                   "HTTP status 400", "HTTP status 401", "HTTP status 403"},
                             [&](const char* kind) { return cause.find(kind) != std::string::npos; });
}

void check_free_space(const fs::path& file, int64_t needed) {
  std::error_code unknown;
  const fs::space_info space = fs::space(file, unknown);
  if (unknown || space.capacity == 0 || std::cmp_greater_equal(space.available, needed)) return;
  throw Error("{}: {} more are needed but {} are free. Make room, or set GRAFT_CACHE to a larger disk",
              file.parent_path().string(), format_bytes(needed), format_bytes(static_cast<int64_t>(space.available)));
}

}  // namespace

Bucket::Bucket(const S3Settings& settings, std::string name, const std::string& role)
    : name_(std::move(name)),
      server_(settings.endpoint.empty() ? "AWS" : settings.endpoint),
      assumes_role_(!role.empty()) {
  start_library(settings);
  using arrow::fs::S3Options;
  const auto service = assumes_role_ ? sts_client(settings) : nullptr;
  S3Options options = service ? S3Options::FromAssumeRole(role, kRoleSession, "", S3Options().load_frequency, service)
                              : S3Options::Defaults();
  if (settings.endpoint.empty()) {
    // AWS serves a bucket only in its own region, whichever one the user works in.
    options.region = arrow::fs::ResolveS3BucketRegion(name_).ValueOr(settings.region);
  } else {
    const size_t colon = settings.endpoint.find("://");
    options.scheme = settings.endpoint.substr(0, colon);
    options.endpoint_override = settings.endpoint.substr(colon + 3);
    options.region = settings.region;
  }
  options.tls_ca_file_path = settings.certificates;
  options.connect_timeout = kBucketConnectSeconds;
  options.request_timeout = kStallSeconds;
  options.retry_strategy = std::make_shared<Retries>();
  auto made = arrow::fs::S3FileSystem::Make(options);
  stop_library_at_exit();
  if (!made.ok()) fail("", made.status().message());
  files_ = *made;
  if (service) check_role(*service, settings, role);
}

bool Bucket::has_object(const std::string& key) const {
  const arrow::Status status = files_->OpenInputFile(name_ + "/" + key).status();
  // A refusal counts as absent: S3 answers 403 and not 404 to a user who may list only a part of the bucket. A real
  // refusal is then reported by the listing that follows, whose error gives a reason.
  const bool is_absent = status.message().starts_with("Path does not exist") || is_refusal(cause_in(status.message()));
  if (!status.ok() && !is_absent) fail(key, status.message());
  return status.ok();
}

std::vector<std::string> Bucket::paths_under(const std::string& folder) const {
  arrow::fs::FileSelector selector;
  selector.base_dir = folder.empty() ? name_ : name_ + "/" + folder;
  selector.recursive = true;
  selector.allow_not_found = true;
  const auto found = files_->GetFileInfo(selector);
  if (!found.ok()) fail(folder, found.status().message());
  std::vector<std::string> paths;
  for (const arrow::fs::FileInfo& info : *found) {
    if (info.IsFile()) paths.push_back(info.path().substr(selector.base_dir.size() + 1));
  }
  std::ranges::sort(paths);
  return paths;
}

// A listing's times are whole seconds, too coarse to tell versions apart, and Arrow leaves its ETags out.
Bucket::Object Bucket::describe(const std::string& key) const {
  const auto file = files_->OpenInputFile(name_ + "/" + key);
  if (!file.ok()) fail(key, file.status().message());
  const auto headers = (*file)->ReadMetadata().ValueOr(nullptr);
  const std::string version = headers ? headers->Get("ETag").ValueOr("") : "";
  if (version.empty()) throw Error("s3://{}/{}: {} gives no ETag, so a change would go unseen", name_, key, server_);
  return {key, (*file)->GetSize().ValueOr(0), version};
}

void Bucket::download(const Object& object, const fs::path& file) const {
  arrow::fs::FileInfo info(name_ + "/" + object.key, arrow::fs::FileType::File);
  info.set_size(object.size);
  const auto source = files_->OpenInputFile(info);
  if (!source.ok()) fail(object.key, source.status().message());

  // The file is written at offsets and not appended to. So where locks don't work, two writers put the same bytes in
  // the same places.
  const fs::path unfinished = file.string() + ".incomplete";
  File partial(unfinished, O_WRONLY | O_CREAT);
  int64_t done = lseek(partial.descriptor(), 0, SEEK_END);
  check_free_space(unfinished, object.size - done);
  std::optional<Progress> progress;
  if (object.size > kPartBytes) progress.emplace(object.key, object.size, Progress::Unit::kBytes, done);

  std::string fault;
  std::deque<std::future<arrow::Result<std::shared_ptr<arrow::Buffer>>>> parts;
  for (int64_t asked = done; done < object.size; parts.pop_front()) {
    for (; asked < object.size && parts.size() < kConcurrentRequests; asked += kPartBytes) {
      parts.push_back(
          std::async(std::launch::async, [&source, asked] { return (*source)->ReadAt(asked, kPartBytes); }));
    }
    const auto part = parts.front().get();
    if (!part.ok() || (*part)->size() != std::min(kPartBytes, object.size - done)) {
      fault = part.ok() ? "a part arrived short" : part.status().message();
      break;
    }
    partial.write(std::string_view(**part));
    done += (*part)->size();
    if (progress) progress->update(done);
  }

  if (done > object.size || describe(object.key) != object) {
    unlink(unfinished.c_str());
    throw Error("s3://{}/{}: changed while it was being fetched. Try again once it is written", name_, object.key);
  }
  if (!fault.empty()) fail(object.key, fault);
  partial.sync();
  const bool finished_by_another = !fs::exists(unfinished) && fs::exists(file);
  if (!finished_by_another) rename_durably(unfinished, file);
}

void Bucket::fail(const std::string& key, const std::string& message) const {
  const std::string cause = cause_in(message);
  if (is_refusal(cause)) {
    throw InputError("s3://{}/{}: {} refuses it ({}). Check the name, the region, and that {} may list and read it",
                     name_, key, server_, cause,
                     assumes_role_ ? "the role" : "your keys (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY)");
  }
  throw Unreachable("s3://{}/{}: can't be fetched from {} ({}). Check the network, the endpoint and its certificate",
                    name_, key, server_, cause);
}

}  // namespace graft::hub
