#include "formats/weights_file.h"

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <set>
#include <system_error>

namespace graft::formats {
namespace {

// A view's storage owns one of these, which keeps the file open.
struct FileRange {
  std::shared_ptr<const WeightsFile> file;
  uint64_t offset;
  uint64_t count;

  static void destroy(void* self) { delete static_cast<FileRange*>(self); }
};

// Returns null for a tensor that is not a view of a file.
const FileRange* range_of(const Tensor& tensor) {
  return tensor.defined() ? tensor.storage().data_ptr().cast_context<FileRange>(FileRange::destroy) : nullptr;
}

std::string errno_text() { return std::generic_category().message(errno); }

// Weights stream faster from huge pages, and filling them takes fewer page faults.
void prefer_huge_pages(const Tensor& block) {
  constexpr size_t kHugePage = 2 << 20;
  void* start = block.data_ptr();
  size_t space = block.nbytes();
  if (std::align(kHugePage, kHugePage, start, space) != nullptr)
    madvise(start, space / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace

WeightsFile::WeightsFile(fs::path path) : path_(std::move(path)), file_(path_, O_RDONLY) {
  struct stat status{};
  if (fstat(file_.descriptor(), &status) != 0 || !S_ISREG(status.st_mode))
    throw InputError("{}: is not a regular file", name());
  size_ = status.st_size;
  modified_ = status.st_mtim;
  constexpr std::string_view kLfsPointer = "version https://git-lfs";
  if (read(0, kLfsPointer.size()) == kLfsPointer)
    throw InputError("{}: is a Git LFS pointer, not the weights; run `git lfs pull`", name());
  if (size_ == 0) return;
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file_.descriptor(), 0);
  if (address == MAP_FAILED) throw Error("{}: can't be mapped: {}", name(), errno_text());
  mapping_ = static_cast<char*>(address);
}

WeightsFile::~WeightsFile() {
  if (mapping_ != nullptr) munmap(mapping_, size_);
}

std::string WeightsFile::read(uint64_t offset, uint64_t count) const {
  std::string bytes(offset < size_ ? std::min(count, size_ - offset) : 0, '\0');
  read_into(bytes.data(), offset, bytes.size());
  return bytes;
}

// Unlike a read of the mapping, pread can't raise SIGBUS if the file has been cut short.
void WeightsFile::read_into(void* destination, uint64_t offset, uint64_t count) const {
  for (uint64_t done = 0; done < count;) {
    const ssize_t got = pread(file_.descriptor(), static_cast<char*>(destination) + done, count - done,
                              static_cast<off_t>(offset + done));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw Error("{}: can't be read: {}", name(), errno_text());
    if (got == 0) report_change();
    done += got;
  }
  check_unchanged();
}

Tensor WeightsFile::tensor(uint64_t offset, at::IntArrayRef shape, at::ScalarType type) const {
  const uint64_t count = c10::multiply_integers(shape) * at::elementSize(type);
  TORCH_INTERNAL_ASSERT(offset <= size_ && count <= size_ - offset);
  if (offset % at::elementSize(type) != 0) {
    Tensor aligned = at::empty(shape, type);
    read_into(aligned.data_ptr(), offset, count);
    return aligned;
  }
  return at::for_blob(mapping_ + offset, shape)
      .context(new FileRange{shared_from_this(), offset, count}, FileRange::destroy)
      .options(type)
      .make_tensor();
}

void WeightsFile::release(uint64_t offset, uint64_t count) const {
  const uint64_t into_page = offset % sysconf(_SC_PAGESIZE);
  madvise(mapping_ + offset - into_page, count + into_page, MADV_DONTNEED);
  check_unchanged();
}

// A write updates the mtime before it changes any byte, so if this check passes after a read, the read was valid. The
// ctime is not compared, because a rename, a new link or a volume's fsGroup changes it harmlessly.
void WeightsFile::check_unchanged() const {
  struct stat status{};
  if (fstat(file_.descriptor(), &status) != 0) throw Error("{}: can't be read: {}", name(), errno_text());
  if (std::cmp_not_equal(status.st_size, size_) || status.st_mtim.tv_sec != modified_.tv_sec ||
      status.st_mtim.tv_nsec != modified_.tv_nsec)
    report_change();
}

void WeightsFile::report_change() const {
  throw Error("{}: changed while it was being read; start again once nothing writes to it", name());
}

void release_pages(const Tensor& tensor) {
  if (const FileRange* range = range_of(tensor)) range->file->release(range->offset, range->count);
}

bool is_view(const Tensor& tensor) { return range_of(tensor) != nullptr; }

void read_into_memory(const std::vector<Tensor>& tensors) {
  constexpr uint64_t kCacheLine = 64;
  struct Move {
    Tensor view;
    uint64_t place;  // The view's offset in the allocation.
  };
  std::vector<Move> moves;
  std::set<const FileRange*> seen;
  uint64_t total = 0;
  for (const Tensor& tensor : tensors) {
    const FileRange* range = range_of(tensor);
    if (range == nullptr || !seen.insert(range).second) continue;
    release_pages(tensor);  // Otherwise a tensor that has been read would be resident twice.
    moves.push_back({tensor, total});
    total += (range->count + kCacheLine - 1) / kCacheLine * kCacheLine;
  }
  if (moves.empty()) return;

  const Tensor block = at::empty({static_cast<int64_t>(total)}, at::kByte);
  prefer_huge_pages(block);
  auto* const start = block.data_ptr<uint8_t>();
  at::parallel_for(0, std::ssize(moves), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const FileRange& range = *range_of(moves[i].view);
      range.file->read_into(start + moves[i].place, range.offset, range.count);
    }
  });
  const auto drop_block = [](void* owner) { delete static_cast<Tensor*>(owner); };
  for (const auto& [view, place] : moves)
    view.storage().set_data_ptr_noswap(at::DataPtr(start + place, new Tensor(block), drop_block, at::kCPU));
}

}  // namespace graft::formats
