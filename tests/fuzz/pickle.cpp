// An input is a pytorch_model.bin, or the pickle and the storage to make one of.
#include <bit>

#include "base/checksum.h"
#include "formats/model_weights.h"
#include "fuzz/target.h"

namespace graft::fuzz {
namespace {

using namespace std::string_literals;

template <class Integer>
std::string little_endian(uint64_t value) {
  return {std::bit_cast<std::array<char, sizeof(Integer)>>(static_cast<Integer>(value)).data(), sizeof(Integer)};
}

// An archive of uncompressed entries, without the checksums that Graft doesn't read.
std::string zipped(const std::map<std::string, std::string>& entries, bool zip64) {
  const auto u16 = little_endian<uint16_t>;
  const auto u32 = little_endian<uint32_t>;
  const auto u64 = little_endian<uint64_t>;
  const auto zeros = [](size_t count) { return std::string(count, '\0'); };
  std::string body;
  std::string directory;
  for (const auto& [name, bytes] : entries) {
    const std::string extra = zip64 ? u16(1) + u16(24) + u64(bytes.size()) + u64(bytes.size()) + u64(body.size()) : "";
    const std::string size = u32(zip64 ? UINT32_MAX : bytes.size());
    directory += fmt::format("PK\1\2{}{}{}{}{}{}{}{}{}", zeros(16), size, size, u16(name.size()), u16(extra.size()),
                             zeros(10), u32(zip64 ? UINT32_MAX : body.size()), name, extra);
    body += fmt::format("PK\3\4{}{}{}{}{}", zeros(22), u16(name.size()), u16(0), name, bytes);
  }
  const std::string wide_end = "PK\6\6" + zeros(36) + u64(directory.size()) + u64(body.size()) + "PK\6\7" + zeros(4) +
                               u64(body.size() + directory.size()) + u32(1);
  return body + directory + (zip64 ? wide_end : "") + "PK\5\6" + zeros(8) + u32(directory.size()) + u32(body.size()) +
         zeros(2);
}

std::string as_archive(const std::string& pickle, bool zip64) {
  return zipped({{"m/byteorder", "little"}, {"m/data.pkl", pickle}, {"m/data/0", std::string(24, '?')}}, zip64);
}

std::string pickled_text(const std::string& text) { return "X" + little_endian<uint32_t>(text.size()) + text; }

// A view of the storage "0". The arguments are the opcodes of its offset, its shape and its strides.
std::string pickled_tensor(const std::string& type, const std::string& view) {
  return "ctorch._utils\n_rebuild_tensor_v2\n((" + pickled_text("storage") + "ctorch\n" + type + "Storage\n" +
         pickled_text("0") + pickled_text("cpu") + "K\6tQ" + view + "\x89" + "ccollections\nOrderedDict\n)RtR";
}

std::vector<std::string> pickle_seeds() {
  const std::string matrix = pickled_tensor("Float", "K\0K\2K\3\x86K\3K\1\x86"s);
  const std::string transposed = pickled_tensor("Half", "K\1(K\3M\2\0t(K\1J\3\0\0\0t"s);
  const std::string parameter =
      "ctorch._utils\n_rebuild_parameter\n" + pickled_tensor("Byte", "\x8a\1\5))") + "\x88}\x87R";
  // Tied tensors, and the attribute that a state dict has.
  const std::string state_dict = "\x80\2ccollections\nOrderedDict\n)Rq\0("s + pickled_text("a") + matrix + "q\1" +
                                 pickled_text("b") + "h\1u}" + pickled_text("_metadata") + "]Nasb.";
  const std::string newer = "\x80\4\x95" + std::string(8, '\0') + "}\x94\x8c\1t" + transposed + "s\x8c\1p" + parameter +
                            "s\x8c\1x\x8c\5torch\x8c\x0bLongStorage\x93s.";
  const std::string legacy = "\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\2M\xe9\3.\x80\2}." +
                             state_dict + "\x80\2](" + pickled_text("0") + "e." + little_endian<uint64_t>(6) +
                             std::string(24, '?');
  return {with_files({{"data.pkl", state_dict}}), with_files({{"data.pkl", newer}}),
          with_files({{"pytorch_model.bin", as_archive(state_dict, false)}}),
          with_files({{"pytorch_model.bin", as_archive(newer, true)}}), with_files({{"pytorch_model.bin", legacy}})};
}

}  // namespace

Target pickle(const fs::path& scratch) {
  const auto run = [scratch](std::string_view bytes) {
    const fs::path first = put_files(scratch, bytes, {"pytorch_model.bin", "data.pkl"})[0];
    const fs::path file = scratch / "pytorch_model.bin";
    // Few mutations of a whole archive would keep its offsets right, so a pickle may come alone.
    if (first != file) put(file, as_archive(read_file(first), false));
    size_t all_bytes = 0;
    for (const auto& [name, tensor] : formats::read_model_weights(scratch)) {
      require(tensor.is_contiguous(), "a tensor is contiguous");
      const auto hash = [&] { return checksum({static_cast<const char*>(tensor.data_ptr()), tensor.nbytes()}); };
      const uint64_t in_the_file = hash();
      formats::read_into_memory({tensor});
      require(hash() == in_the_file, "a tensor is the same in memory");
      all_bytes += tensor.nbytes();
    }
    require(all_bytes <= 8 * fs::file_size(file), "the tensors are no larger than eight times their file");
  };
  return {run,
          pickle_seeds(),
          {"cos\nsystem\n",
           "BFloat16",
           "Double",
           "Bool",
           "_with_state",
           "big",
           "K\0"s,
           "J\xff\xff\xff\xff",
           "\x8a\6\0\0\0\0\0\1"s,
           "h\0"s,
           "r\0\0\0\0"s,
           "j\0\0\0\0"s,
           "\x85",
           "(",
           "t",
           "R",
           "b",
           "Q",
           "N",
           "}",
           "]",
           "G12345678",
           "PK\5\6",
           "PK\6\7",
           "\xff\xff\xff\xff"}};
}

}  // namespace graft::fuzz
