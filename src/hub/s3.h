// s3:// addresses, and their cache:
//   v1/BUCKET/blobs/HASH             an object, named for its endpoint, key, size and ETag
//   v1/BUCKET/snapshots/HASH/PATH    links to them, named for all their paths and versions
//   v1/BUCKET/locks/HASH             held while a blob is written
// So a snapshot never changes under a run, and never holds an object that has since been deleted.
#pragma once

#include "hub/snapshot.h"

namespace graft::hub {

// If the URI names a folder, the contents are that folder's. If it names an object or a glob, they are those of the
// folder above, and the address's path is the object's name or the glob.
using SelectInFolder = std::function<Selection(const Address&, const Contents&)>;

// `uri` is `s3://bucket[/key]`. `role` is the ARN of an IAM role to assume, or is empty.
Snapshot fetch_s3_snapshot(const std::string& uri, const SelectInFolder& select, const std::string& role = {});

}  // namespace graft::hub
