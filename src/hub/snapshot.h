// Downloads the needed files of one commit into the cache, with as few requests to the hub as possible.
#pragma once

#include <functional>
#include <string>

#include "hub/address.h"
#include "hub/selection.h"

namespace graft::hub {

struct Snapshot {
  fs::path folder;
  std::string commit;
  Selection selection;
};

using Select = std::function<Selection(const Contents&)>;

Snapshot fetch_snapshot(const Address& address, const Select& select);

}  // namespace graft::hub
