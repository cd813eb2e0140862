// The environment variables through which NCCL is configured. It reads them at its first use.
#pragma once

#include <thread>

#include "base/process.h"

namespace graft::parallel {

// Sets those that the user hasn't. Keep it until this process, and any ranks that it starts, are done with NCCL.
//
// NCCL_DEBUG prints to standard output, which would spoil rank 0's JSON and which the other ranks discard. So this
// object passes that log on to what is standard error now.
class NcclEnvironment {
 public:
  NcclEnvironment();

 private:
  Descriptor log_reader_, log_writer_, errors_;
  std::jthread forwarder_;
};

}  // namespace graft::parallel
