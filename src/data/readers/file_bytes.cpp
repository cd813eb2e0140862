#include "data/readers/file_bytes.h"

#include <arrow/util/compression.h>
#include <fcntl.h>
#include <unistd.h>

#include <system_error>
#include <vector>

#include "base/error.h"

namespace graft::data {
namespace {

constexpr uint64_t kAlwaysUnpackedMiB = 256;
constexpr uint64_t kMostExpansion = 200;  // Text shrinks by 3 to 20 times.

bool is_gzip(std::string_view bytes) { return bytes.starts_with("\x1F\x8B"); }

// The second magic number is that of a skippable frame, with which pzstd starts its files.
bool is_zstd(std::string_view bytes) {
  return bytes.starts_with("\x28\xB5\x2F\xFD") || bytes.starts_with("\x50\x2A\x4D\x18");
}

Spool drain_pipe(const fs::path& path) {
  const File pipe(path, O_RDONLY);
  Spool bytes;
  std::vector<char> buffer(1 << 16);
  while (const ssize_t count = read(pipe.descriptor(), buffer.data(), buffer.size())) {
    if (count > 0) bytes.write({buffer.data(), static_cast<size_t>(count)});
    if (count < 0 && errno != EINTR)
      throw InputError("{}: can't be read: {}", path.string(), std::generic_category().message(errno));
  }
  return bytes;
}

}  // namespace

FileBytes::FileBytes(const fs::path& path, Notify notify) : name_(path.string()), notify_(std::move(notify)) {
  if (fs::is_regular_file(path)) {
    mapped_ = std::make_unique<MappedFile>(path);
  } else {
    replace(drain_pipe(path));
  }
  if (is_gzip(bytes()) || is_zstd(bytes())) unpack();
}

void FileBytes::unpack() {
  const std::string_view packed = bytes();
  const bool gzip = is_gzip(packed);
  const auto damaged = [&](std::string_view cause) {
    return InputError("{}: can't be unpacked as {}, so it may be damaged or cut short: {}", name_,
                      gzip ? "gzip" : "zstd", cause);
  };
  const auto codec = arrow::util::Codec::Create(gzip ? arrow::Compression::GZIP : arrow::Compression::ZSTD);
  const auto stream = codec.ValueOrDie()->MakeDecompressor().ValueOrDie();
  std::vector<uint8_t> buffer(1 << 20);
  Spool output;
  uint64_t size = 0;
  for (std::string_view rest = packed; !rest.empty() || !stream->IsFinished();) {
    // The file may be several compressed files, concatenated.
    if (stream->IsFinished() && !stream->Reset().ok()) throw damaged("a part can't be started");
    const auto step = stream->Decompress(std::ssize(rest), reinterpret_cast<const uint8_t*>(rest.data()),
                                         std::ssize(buffer), buffer.data());
    if (!step.ok()) throw damaged(step.status().message());
    if (step->bytes_read == 0 && step->bytes_written == 0 && !stream->IsFinished()) throw damaged("it ends early");
    rest.remove_prefix(step->bytes_read);
    reached(rest);
    check_unpacked_size(size += step->bytes_written, packed.size(), name_);
    output.write({reinterpret_cast<const char*>(buffer.data()), static_cast<size_t>(step->bytes_written)});
  }
  replace(std::move(output));
}

void FileBytes::replace(Spool bytes) {
  const Descriptor file = std::move(bytes).finish();
  mapped_ = std::make_unique<MappedFile>(fmt::format("/proc/self/fd/{}", file.number()));
  released_ = 0;
}

void FileBytes::release_before(size_t offset) {
  if (offset < released_) {
    release();
  } else {
    // The range overlaps the last one, because a page fault near its end may have mapped some of its pages again.
    mapped_->release(bytes().substr(0, offset).substr(released_ - std::min(released_, kReleasedAtOnce)));
  }
  released_ = offset;
}

void check_unpacked_size(uint64_t unpacked, uint64_t packed, std::string_view file) {
  if (unpacked <= std::max(kAlwaysUnpackedMiB << 20, kMostExpansion * packed)) return;
  throw InputError("{}: unpacks to over {} MiB and over {} times its size; if that is right, give it uncompressed",
                   file, kAlwaysUnpackedMiB, kMostExpansion);
}

}  // namespace graft::data
