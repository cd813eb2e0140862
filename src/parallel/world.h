#pragma once

#include <memory>

#include "parallel/group.h"
#include "parallel/launch.h"

namespace graft::parallel {

// This rank's connections to the others; with one rank, none. Make it before anything that can fail or take long, and
// keep it until the results are written.
//
// While it lives, ranks other than 0 print nothing, and a lost rank is named and `end_process` is called (watch.h).
// Its destructor waits for the other ranks; or, if an exception is passing, stops them, and leaves standard error
// open only on the rank that failed first.
class World {
 public:
  // An InputError unless `tensor_size` divides launch.size.
  World(const Launch& launch, int64_t tensor_size, EndProcess end_process);
  ~World();

  Groups groups() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace graft::parallel
