// The records and their fields are those of PKWARE's APPNOTE.TXT, sections 4.3 and 4.5.3.
#include "formats/zip_directory.h"

#include <cstring>

namespace graft::formats {
namespace {

class ZipDirectoryReader {
 public:
  explicit ZipDirectoryReader(const WeightsFile& file) : file_(file) {}

  std::map<std::string, ZipEntry> read() const {
    constexpr uint64_t kMostDirectoryBytes = 16 << 20;
    const ZipEntry place = find_directory();
    require(place.size <= kMostDirectoryBytes);
    const std::string directory = file_.read(place.offset, place.size);
    require(directory.size() == place.size);
    std::map<std::string, ZipEntry> entries;
    for (std::string_view rest = directory; !rest.empty();) require(entries.insert(take_entry(rest)).second);
    return entries;
  }

 private:
  static constexpr uint32_t kInZip64Field = 0xffffffff;

  void require(bool holds) const {
    if (!holds) throw InputError("{}: is truncated or damaged; download or copy it again", file_.name());
  }

  template <class Integer>
  Integer field(std::string_view record, size_t offset) const {
    require(offset + sizeof(Integer) <= record.size());
    Integer value{};
    std::memcpy(&value, record.data() + offset, sizeof value);
    return value;
  }

  // Only a comment may follow the end record. In a zip64 archive, a locator before it points to a wider end record.
  ZipEntry find_directory() const {
    constexpr uint64_t kLocatorBytes = 20;
    constexpr uint64_t kEndBytes = 22;
    constexpr uint64_t kWideEndBytes = 56;
    constexpr uint64_t kLongestTail = kLocatorBytes + kEndBytes + 0xffff;
    const std::string tail = file_.read(file_.size() - std::min(file_.size(), kLongestTail), kLongestTail);
    require(tail.size() >= kEndBytes);
    const size_t end = tail.rfind("PK\5\6", tail.size() - kEndBytes);
    require(end != std::string::npos);
    if (end < kLocatorBytes || tail.compare(end - kLocatorBytes, 4, "PK\6\7") != 0)
      return {.offset = field<uint32_t>(tail, end + 16), .size = field<uint32_t>(tail, end + 12)};
    const std::string wide_end = file_.read(field<uint64_t>(tail, end - kLocatorBytes + 8), kWideEndBytes);
    require(wide_end.starts_with("PK\6\6"));
    return {.offset = field<uint64_t>(wide_end, 48), .size = field<uint64_t>(wide_end, 40)};
  }

  // Returns the data of the entry's zip64 extra field, or "" if it has none.
  std::string_view zip64_values(std::string_view extra) const {
    while (extra.size() >= 4) {
      const std::string_view values = extra.substr(4, field<uint16_t>(extra, 2));
      if (field<uint16_t>(extra, 0) == 1) return values;
      extra.remove_prefix(4 + values.size());
    }
    return {};
  }

  std::pair<std::string, ZipEntry> take_entry(std::string_view& directory) const {
    constexpr size_t kHeaderBytes = 46;
    constexpr size_t kLocalHeaderBytes = 30;
    require(directory.starts_with("PK\1\2"));
    const size_t name_bytes = field<uint16_t>(directory, 28);
    const size_t extra_bytes = field<uint16_t>(directory, 30);
    const size_t all_bytes = kHeaderBytes + name_bytes + extra_bytes + field<uint16_t>(directory, 32);
    require(all_bytes <= directory.size());
    const std::string_view header = directory.substr(0, all_bytes);
    directory.remove_prefix(all_bytes);
    if (field<uint16_t>(header, 10) != 0 || (field<uint16_t>(header, 8) & 1) != 0) {
      throw InputError("{}: is compressed or encrypted, which torch.save never does; unzip it, or save it again",
                       file_.name());
    }

    // The zip64 field holds only those of the next three values that don't fit the header, in this order.
    const std::string_view wide = zip64_values(header.substr(kHeaderBytes + name_bytes, extra_bytes));
    size_t wide_values_used = 0;
    const auto widened = [&](size_t offset) -> uint64_t {
      const auto value = field<uint32_t>(header, offset);
      return value == kInZip64Field ? field<uint64_t>(wide, 8 * wide_values_used++) : value;
    };
    const uint64_t size = widened(24);
    const uint64_t stored_size = widened(20);
    const uint64_t local_offset = widened(42);

    // The local header's extra field differs from the directory's: PyTorch pads it to align the bytes.
    const std::string local = file_.read(local_offset, kLocalHeaderBytes);
    require(local.starts_with("PK\3\4"));
    const uint64_t offset = local_offset + kLocalHeaderBytes + field<uint16_t>(local, 26) + field<uint16_t>(local, 28);
    require(size == stored_size && offset <= file_.size() && size <= file_.size() - offset);
    return {std::string(header.substr(kHeaderBytes, name_bytes)), {offset, size}};
  }

  const WeightsFile& file_;
};

}  // namespace

std::map<std::string, ZipEntry> read_zip_directory(const WeightsFile& file) { return ZipDirectoryReader(file).read(); }

}  // namespace graft::formats
