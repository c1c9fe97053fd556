#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backup.h"
#include "device.h"
#include "tensoryard.h"

namespace tensoryard {

struct Tag {
  std::string name;
  ty_backup backup = TY_BACKUP_AUTO;
  bool readonly = false;
  bool paused = false;
};

// One allocation. Its addresses are fixed; what stands behind them comes and goes:
//
//   active   memory, mapped
//   staged   memory, not mapped
//   paused   neither
//
// On the host, a staged segment can still be read, and so can a paused one that has a backup.
struct Segment {
  Range range;
  int device = TY_HOST;
  Tag* tag = nullptr;
  std::optional<Handle> memory;
  bool mapped = false;
  // Set when the memory is left from a failed resume, and so may hold anything.
  bool stale = false;
  std::unique_ptr<Backup> backup;
  // In a read-only tag: that of the contents at the latest pause.
  std::optional<uint64_t> checksum;

  void map(Device& on) {
    if (!memory) memory = on.create(range.size);
    if (!mapped) on.map(range, *memory);
    mapped = true;
  }
  void unmap(Device& on) {
    if (mapped) on.unmap(range);
    mapped = false;
  }
  void release(Device& on) {
    unmap(on);
    if (memory) on.is_host() && backup ? backup->show(range) : on.release(range, *memory);
    memory.reset();
    stale = false;
  }
};

}  // namespace tensoryard
