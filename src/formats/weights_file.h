// A file of weights, and tensors that are views of it.
//
// A view costs no memory until it is read, so a run can be planned, and a model quantised or exported, one tensor at
// a time. But a view shows whatever the file holds now, and `cp` overwrites a file in place. So whoever takes a view
// must end with one of two calls: release_pages, after reading it once, or read_into_memory, to go on using it. Both
// throw if the file has changed since it was opened.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/files.h"
#include "ops/tensor.h"

namespace graft::formats {

using NamedTensors = std::map<std::string, Tensor>;

// It must be owned by a shared_ptr, since its views keep it open.
class WeightsFile : public std::enable_shared_from_this<WeightsFile> {
 public:
  explicit WeightsFile(fs::path path);
  WeightsFile(const WeightsFile&) = delete;
  WeightsFile& operator=(const WeightsFile&) = delete;
  ~WeightsFile();

  std::string name() const { return path_.string(); }
  uint64_t size() const { return size_; }

  // Returns a copy of `count` bytes, or of fewer if the file ends first.
  std::string read(uint64_t offset, uint64_t count) const;
  void read_into(void* destination, uint64_t offset, uint64_t count) const;
  // A read-only, contiguous tensor, which must lie inside the file. It is a view if `offset` is aligned for the type,
  // and otherwise a copy.
  Tensor tensor(uint64_t offset, at::IntArrayRef shape, at::ScalarType type) const;
  // Takes these bytes out of resident memory, and checks that the file has not changed.
  void release(uint64_t offset, uint64_t count) const;

 private:
  void check_unchanged() const;
  [[noreturn]] void report_change() const;

  fs::path path_;
  File file_;
  uint64_t size_ = 0;
  timespec modified_{};
  char* mapping_ = nullptr;
};

// Gives back the resident pages of a view, which stays readable. Other tensors are left alone.
void release_pages(const Tensor& tensor);

bool is_view(const Tensor& tensor);

// Moves the views among `tensors` to memory of the process's own, after which nothing done to their files affects them.
// Every tensor that shares a storage with one of them moves too. They share one allocation, which is in huge pages
// if it is large, and which lives until the last of them goes.
void read_into_memory(const std::vector<Tensor>& tensors);

}  // namespace graft::formats
