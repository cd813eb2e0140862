// The file is a series of TFRecords, each holding a protocol buffer `Event`. Field numbers are those of TensorBoard's
// event.proto and summary.proto.
#include "report/event_file.h"

#include <crc32c/crc32c.h>
#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <chrono>

#include "report/curves.h"

namespace graft::report {
namespace {

enum EventField : uint8_t { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
constexpr std::string_view kPrefix = "events.out.tfevents.graft.";
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueNumber = 2;
constexpr int kSessionStatus = 1;
constexpr int kSessionStart = 1;

template <class T>
std::string bytes_of(T value) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

// A field opens with its number and, in the low three bits, how its value is encoded.
std::string integer_field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string double_field(int number, double value) { return varint(number << 3 | 1) + bytes_of(value); }
std::string float_field(int number, float value) { return varint(number << 3 | 5) + bytes_of(value); }
std::string bytes_field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

// Appends TFRecord's masked checksum, which is the CRC-32C rotated right by 15 bits, plus a constant.
std::string with_checksum(const std::string& bytes) {
  constexpr uint32_t kMaskOffset = 0xA282EAD8U;
  return bytes + bytes_of<uint32_t>(std::rotr(crc32c::Crc32c(bytes), 15) + kMaskOffset);
}

// TensorBoard reads files in the order of their names. The usual timestamp in a name could repeat, or go backwards when
// a run moves to another machine, so the files are numbered instead.
fs::path next_event_path(const fs::path& folder) {
  int64_t last = 0;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    int number = 0;
    if (name.starts_with(kPrefix)) std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), number);
    last = std::max<int64_t>(last, number);
  }
  return folder / fmt::format("{}{:06}", kPrefix, last + 1);
}

}  // namespace

bool has_event_file(const fs::path& folder) {
  return std::ranges::any_of(fs::directory_iterator(folder), [](const fs::directory_entry& entry) {
    return entry.path().filename().string().starts_with(kPrefix);
  });
}

EventFile::EventFile(const fs::path& folder, int64_t first_step)
    : file_(next_event_path(folder), O_WRONLY | O_CREAT | O_EXCL) {
  write_event(0, bytes_field(kFileVersion, "brain.Event:2"));
  write_event(first_step, bytes_field(kSessionLog, integer_field(kSessionStatus, kSessionStart)));
}

void EventFile::record(const Json& line) {
  std::string summary;
  for (const Curve& curve : curves_for(line)) {
    if (const std::optional<double> value = curve.value_in(line)) {
      summary += bytes_field(kSummaryValue,
                             bytes_field(kValueTag, curve.tag) + float_field(kValueNumber, static_cast<float>(*value)));
    }
  }
  write_event(line.at("step"), bytes_field(kSummary, summary));
}

void EventFile::write_event(int64_t step, const std::string& content) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::string event = double_field(kWallTime, now.count()) + integer_field(kStep, step) + content;
  file_.write(with_checksum(bytes_of<uint64_t>(event.size())) + with_checksum(event));
}

}  // namespace graft::report
