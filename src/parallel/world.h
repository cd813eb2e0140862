// Sets up and tears down the process groups of a distributed run.
#pragma once

#include <memory>

#include "parallel/group.h"
#include "parallel/launch.h"

namespace graft::parallel {

// This rank's connections to the other ranks, of which a single process has none. Create it before anything that can
// fail or take long, and keep it until the results are written.
//
// While it lives, ranks other than 0 print nothing, and if a rank is lost it is reported and `end_process` is called
// (watch.h). The destructor waits for the other ranks to finish. If an exception is unwinding, it stops them instead,
// and leaves standard error open only on the rank that failed first.
class World {
 public:
  // Throws InputError unless `tensor_size` divides launch.size.
  World(const Launch& launch, int64_t tensor_size, EndProcess end_process);
  ~World();

  Groups groups() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace graft::parallel
