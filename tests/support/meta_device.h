// ATen's meta device, whose tensors have no values, as a stand-in for a GPU.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace graft::testing {

// Gives the meta device the shape-only kernels that it lacks in C++, such as the embedding's, and gives its tensors
// dummy addresses.
void complete_meta_device();

// While this object lives, an operation throws if on a GPU it would fail for a CPU operand, or would make the host
// wait. The only wait allowed is a plain copy to the host, which reads() counts and which gives zeros.
class StrictMetaDevice {
 public:
  StrictMetaDevice();

  int64_t reads() const;
  int64_t launches() const;  // Counts ATen's operations that would each start a kernel.

 private:
  int64_t earlier_reads_, earlier_launches_;
  c10::impl::IncludeDispatchKeyGuard watching_;
};

}  // namespace graft::testing
