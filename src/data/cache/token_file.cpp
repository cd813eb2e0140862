#include "data/cache/token_file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <system_error>

#include "base/checksum.h"
#include "base/error.h"

namespace graft::data {
namespace {

constexpr size_t kBlockBytes = 32 << 10;

// A record is this header followed by the ids, any labels, any branches, and the text. Unless the data has its own
// labels, each label is either its id or kIgnored. The labels are then left out, and an untrained id is stored as ~id.
struct RecordHead {
  Entry entry;
  uint32_t file;
  uint32_t is_named;  // Whether the text started with that file's name, which is stripped before storing.
  uint32_t ids;
  uint32_t labels;
  uint32_t branches;
  int32_t answer;
  uint32_t trained;
  uint32_t longest_sequence;
  uint32_t text_bytes;

  size_t branches_offset() const { return sizeof(RecordHead) + (size_t{ids} + labels) * sizeof(int32_t); }
  size_t text_offset() const { return branches_offset() + branches * sizeof(Example::Branch); }
  size_t record_bytes() const { return text_offset() + text_bytes; }
};

RecordHead head_of(std::string_view record) {
  RecordHead head{};
  std::memcpy(&head, record.data(), sizeof head);
  return head;
}

std::string header_for(const TokenFileLabel& label) {
  return fmt::format("graft tokens {} {}\n", kTokenFileVersion, label.key);
}

std::string end_record(uint64_t sum) {
  const RecordHead head{.entry = Entry::kEnd};
  return std::string(reinterpret_cast<const char*>(&head), sizeof head) + fmt::format("{:016x}", sum);
}

bool has_own_labels(const Example& example) {
  return !std::ranges::equal(example.ids, example.labels,
                             [](int32_t id, int32_t label) { return label == id || label == kIgnored; });
}

}  // namespace

TokenFile::TokenFile(Descriptor file, TokenFileLabel label) : file_(std::move(file)), label_(std::move(label)) {
  if (struct stat status{}; fstat(file_.number(), &status) == 0) size_ = status.st_size;
}

std::optional<TokenFile::Index> TokenFile::check() const {
  const std::string header = header_for(label_);
  if (size_ < header.size() || read(0, header.size()) != header) return std::nullopt;
  Index index{.examples_of_files = std::vector<size_t>(label_.files.size())};
  uint64_t sum = checksum(header);
  for (uint64_t offset = header.size(); offset + sizeof(RecordHead) <= size_;) {
    const RecordHead head = head_of(read(offset, sizeof(RecordHead)));
    const uint64_t end = offset + head.record_bytes();
    if (end > size_ || head.entry > Entry::kEnd || (head.is_named != 0 && head.file >= label_.files.size())) break;
    if (head.entry == Entry::kEnd) {
      const std::string expected = end_record(sum);
      if (size_ - offset != expected.size() || read(offset, expected.size()) != expected) break;
      return index;
    }
    index[head.entry == Entry::kWarning ? Entry::kNotice : head.entry].push_back(offset);
    index.totals.add(head.ids, head.trained, head.longest_sequence);
    if (head.entry == Entry::kExample && head.file < label_.files.size()) ++index.examples_of_files[head.file];
    // This reads in pieces, since a damaged header may claim gigabytes.
    for (; offset < end; offset = std::min(end, offset + kBlockBytes))
      sum = checksum(read(offset, std::min(kBlockBytes, end - offset)), sum);
  }
  return std::nullopt;
}

Entry TokenFile::entry_at(uint64_t offset) const { return head_of(record_at(offset)).entry; }

Example TokenFile::example_at(uint64_t offset) const {
  const std::string_view record = record_at(offset);
  const RecordHead head = head_of(record);
  Example example{std::vector<int32_t>(head.ids), std::vector<int32_t>(head.ids)};
  const size_t bytes = head.ids * sizeof(int32_t);
  std::memcpy(example.ids.data(), &record[sizeof head], bytes);
  example.answer = head.answer;
  example.branches.resize(head.branches);
  std::ranges::copy(record.substr(head.branches_offset(), head.text_offset() - head.branches_offset()),
                    reinterpret_cast<char*>(example.branches.data()));
  if (head.labels == head.ids) {
    std::memcpy(example.labels.data(), &record[sizeof head + bytes], bytes);
    return example;
  }
  for (size_t at = 0; at < head.ids; ++at) {
    const int32_t stored = example.ids[at];
    example.ids[at] = stored < 0 ? ~stored : stored;
    example.labels[at] = stored < 0 ? kIgnored : stored;
  }
  return example;
}

std::string TokenFile::text_at(uint64_t offset) const {
  const std::string_view record = record_at(offset);
  const RecordHead head = head_of(record);
  return (head.is_named == 0 ? "" : label_.files.at(head.file)) + std::string(record.substr(head.text_offset()));
}

std::string_view TokenFile::record_at(uint64_t offset) const {
  return read(offset, head_of(read(offset, sizeof(RecordHead))).record_bytes());
}

std::string_view TokenFile::read(uint64_t offset, size_t size) const {
  if (offset < block_offset_ || offset + size > block_offset_ + block_.size()) {
    block_.resize(std::max(size, kBlockBytes));
    block_offset_ = offset;
    size_t filled = 0;
    while (filled < size) {
      const ssize_t count = pread(file_.number(), &block_[filled], block_.size() - filled, offset + filled);
      if (count > 0) filled += count;
      if (count > 0 || (count < 0 && errno == EINTR)) continue;
      const std::string cause = count == 0 ? "it has been cut short" : std::generic_category().message(errno);
      block_.clear();
      throw Error("the file of the data's tokens can't be read: {}; start again, or resume", cause);
    }
    block_.resize(filled);
  }
  return std::string_view(block_).substr(offset - block_offset_, size);
}

TokenWriter::TokenWriter(Spool output, TokenFileLabel label) : output_(std::move(output)), label_(std::move(label)) {
  const std::string header = header_for(label_);
  output_.write(header);
  checksum_ = checksum(header);
}

void TokenWriter::add_row(const Example& example, bool was_cut, std::string_view place, size_t file) {
  if (example.trained_tokens() == 0) return add_text(was_cut ? Entry::kDropped : Entry::kBlank, place, file);
  if (was_cut) add_text(Entry::kCut, place, file);
  add(Entry::kExample, example, place, file);
}

void TokenWriter::add_prompt(const Example& prompt, std::string_view reward_inputs, std::string_view place,
                             size_t file) {
  add(Entry::kExample, prompt, place, file);
  if (!reward_inputs.empty()) add_text(Entry::kRewardInputs, reward_inputs, file);
}

void TokenWriter::add(Entry entry, const Example& example, std::string_view text, size_t file) {
  const bool is_named = file < label_.files.size() && text.starts_with(label_.files[file]);
  if (is_named) text.remove_prefix(label_.files[file].size());
  const auto ids = static_cast<uint32_t>(example.size());
  const RecordHead head{.entry = entry,
                        .file = static_cast<uint32_t>(file),
                        .is_named = is_named ? 1U : 0U,
                        .ids = ids,
                        .labels = has_own_labels(example) ? ids : 0,
                        .branches = static_cast<uint32_t>(example.branches.size()),
                        .answer = example.answer,
                        .trained = static_cast<uint32_t>(example.trained_tokens()),
                        .longest_sequence = static_cast<uint32_t>(example.longest_sequence()),
                        .text_bytes = static_cast<uint32_t>(text.size())};
  record_.resize(head.record_bytes());
  char* next = record_.data();
  const auto put = [&](const auto& value) {
    std::memcpy(next, &value, sizeof value);
    next += sizeof value;
  };
  put(head);
  for (size_t at = 0; at < ids; ++at)
    put(head.labels == 0 && example.labels[at] == kIgnored ? ~example.ids[at] : example.ids[at]);
  for (size_t at = 0; at < head.labels; ++at) put(example.labels[at]);
  for (const Example::Branch& branch : example.branches) put(branch);
  std::ranges::copy(text, next);

  output_.write(record_);
  for (size_t at = 0; at < record_.size(); at += kBlockBytes)
    checksum_ = checksum(std::string_view(record_).substr(at, kBlockBytes), checksum_);
  ++counts_[static_cast<size_t>(entry)];
}

std::shared_ptr<const TokenFile> TokenWriter::finish() && {
  output_.write(end_record(checksum_));
  if (auto bytes = output_.take_bytes()) return std::make_shared<TokenFile>(*std::move(bytes), std::move(label_));
  return std::make_shared<TokenFile>(std::move(output_).finish(), std::move(label_));
}

}  // namespace graft::data
