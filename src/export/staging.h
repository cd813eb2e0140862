// An export is written to a temporary folder and then renamed, so a failed one changes nothing and leaves no files.
#pragma once

#include <list>

#include "base/files.h"
#include "train/checkpoints.h"

namespace graft::exporting {

// Whether the path doesn't exist, or is a folder that is empty but for lost+found and abandoned temporary folders.
bool is_vacant(const fs::path& path);

// A temporary folder that becomes `destination` on commit().
class StagedFolder {
 public:
  enum class IfOccupied {
    kRefuse,
    kReplace,    // Whatever was there is deleted.
    kOverwrite,  // Files of the same names are replaced, and all others stay.
  };

  explicit StagedFolder(const fs::path& destination, IfOccupied if_occupied = IfOccupied::kRefuse);

  fs::path path() const { return temporary_.path() / "new"; }
  void commit() const;

 private:
  fs::path destination_;
  IfOccupied if_occupied_;
  TemporaryFolder temporary_;
};

// Replaces the adapters in some folders, and keeps each folder's former files in its train::kAsTrainedFolder.
class StagedAdapters {
 public:
  // Returns an empty folder for the adapter that will replace the one in `folder`.
  fs::path stage(const fs::path& folder);
  void commit() const;

 private:
  std::list<TemporaryFolder> temporaries_;  // One inside each folder.
};

}  // namespace graft::exporting
