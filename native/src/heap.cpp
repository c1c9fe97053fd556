#include "heap.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <future>
#include <utility>

#include "error.h"

namespace tensoryard {
namespace {

std::string mebibytes(size_t size) { return std::to_string(size >> 20) + " MiB"; }

ty_backup backup_kind(const Segment& segment) {
  ty_backup kind = segment.tag->backup;
  if (segment.device != TY_HOST) return kind == TY_BACKUP_AUTO ? TY_BACKUP_HOST : kind;
  if (kind == TY_BACKUP_AUTO) return TY_BACKUP_DISK;
  return kind == TY_BACKUP_HOST ? TY_BACKUP_PAGEABLE : kind;
}

bool needs_backup(const Segment& segment) {
  return !segment.backup && segment.tag->backup != TY_BACKUP_NONE;
}

bool lost_contents(const Segment& segment) { return !segment.memory || segment.stale; }

// Runs each device's transfer on a thread of its own, and throws only when all have ended.
void run_in_parallel(void (*move)(Transfer&), std::map<int, Transfer>& transfers) {
  auto policy = std::launch::deferred;
  if (transfers.size() > 1) policy = std::launch::async;
  std::vector<std::future<void>> runs;
  for (auto& entry : transfers) runs.push_back(std::async(policy, move, std::ref(entry.second)));
  for (auto& run : runs) run.wait();
  for (auto& run : runs) run.get();
}

// Carries on past failures. Returns whether there were none.
template <typename Action>
bool attempt_each(std::map<int, Transfer>& transfers, Action action) {
  bool complete = true;
  for (auto& entry : transfers) {
    Transfer& transfer = entry.second;
    Device& device = *transfer.port->device;
    complete &= attempt([&] {
      Device::Scope scope(device);
      for (auto& item : transfer.items) complete &= attempt([&] { action(item, device); });
    });
  }
  return complete;
}

// A driver that failed once often works the next time, and undoing must not stop half way.
template <typename Action>
bool insist_on_each(std::map<int, Transfer>& transfers, Action action) {
  return attempt_each(transfers, action) || attempt_each(transfers, action);
}

Heap::Tags those(const Heap::Tags& tags, bool paused) {
  Heap::Tags chosen;
  for (Tag* tag : tags) {
    if (tag->paused == paused) chosen.insert(tag);
  }
  return chosen;
}

}  // namespace

void Heap::configure(size_t host_budget, size_t margin, std::string backup_dir) {
  host_budget_ = host_budget;
  margin_ = margin;
  backup_dir_ = std::move(backup_dir);
  if (pinned_.capacity() > host_budget_) pinned_.shrink();
}

Tag& Heap::define_tag(const std::string& name, ty_backup backup) {
  Tag& defined = tags_[name];
  defined.name = name;
  defined.backup = backup;
  return defined;
}

Tag& Heap::tag(const std::string& name) {
  auto found = tags_.find(name);
  if (found == tags_.end()) throw Error(TY_INVALID, "There is no tag '" + name + "'.");
  return found->second;
}

char* Heap::allocate(Tag& tag, int device, size_t size) {
  if (tag.paused) throw Error(TY_TAG_PAUSED, "Tag '" + tag.name + "' is paused. Resume it first.");
  if (size == 0) throw Error(TY_INVALID, "Cannot allocate 0 bytes.");
  Device& on = *port(device).device;
  if (size > SIZE_MAX / 2) throw Error(TY_OUT_OF_MEMORY, "No device has " + mebibytes(size) + ".");
  size = (size + on.page_size() - 1) / on.page_size() * on.page_size();
  if (margin_ > 0) check_room(device, size);

  Device::Scope scope(on);
  Segment segment;
  segment.range = {on.reserve(size), size};
  segment.device = device;
  segment.tag = &tag;
  try {
    segment.map(on);
    char* start = segment.range.start;
    segments_.emplace(start, std::move(segment));
    return start;
  } catch (...) {
    attempt([&] { segment.release(on); });
    attempt([&] { on.unreserve(segment.range); });
    throw;
  }
}

void Heap::free(char* address) {
  auto found = segments_.find(address);
  if (found == segments_.end()) throw Error(TY_INVALID, "No segment starts at this address.");
  // The caller has let go of it, so it is forgotten even if the driver then fails.
  Segment segment = std::move(segments_.extract(found).mapped());
  Device& on = *port(segment.device).device;
  Device::Scope scope(on);
  segment.backup.reset();
  if (segment.mapped) on.synchronize();  // Callers count on this, as cudaFree does it.
  segment.release(on);
  on.unreserve(segment.range);
}

Segment* Heap::find(const char* address) {
  auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return nullptr;
  Segment& segment = std::prev(after)->second;
  return address < segment.range.start + segment.range.size ? &segment : nullptr;
}

Report Heap::stage_pause(const Tags& tags) {
  Tags active = those(tags, false);
  Transfers transfers = plan(active, needs_backup);
  try {
    choose_copies(transfers);
    make_backups(transfers);
    run_in_parallel(move_out, transfers);
  } catch (const std::exception& error) {
    bool undone = insist_on_each(transfers, [](auto& item, Device& on) { item.segment->map(on); });
    for (auto& entry : transfers) {
      for (auto& item : entry.second.items) item.segment->backup.reset();
    }
    if (undone) throw;
    // The memory is still held, so a resume that works brings all of it back.
    for (Tag* tag : active) tag->paused = true;
    throw Error(TY_TAG_PAUSED, std::string(error.what()) + " Mapping the memory again failed too.");
  }
  for (Tag* tag : active) tag->paused = true;
  return report(transfers);
}

Report Heap::commit_pause(const Tags& tags) {
  auto started = std::chrono::steady_clock::now();
  // Memory whose backup was lost with a failed staging holds the only copy, so it stays.
  Transfers transfers = plan(those(tags, true), [](const Segment& segment) {
    return segment.memory && (segment.stale || !needs_backup(segment));
  });
  insist_on_each(transfers, [](auto& item, Device& on) {
    if (item.copy) item.segment->release(on);
  });
  for (auto& entry : transfers) {
    for (auto& item : entry.second.items) item.copy = item.copy && !item.segment->memory;
  }
  Report freed = report(transfers);
  for (ty_row& row : freed.rows) row.copied_bytes = 0;
  freed.map_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  return freed;
}

Report Heap::resume(const Tags& tags) {
  Tags paused = those(tags, true);
  Transfers transfers = plan(paused, lost_contents);
  for (auto& [device, transfer] : transfers) {
    size_t needed = 0;
    for (auto& item : transfer.items) needed += item.segment->memory ? 0 : item.segment->range.size;
    if (needed > 0) check_room(device, needed);
  }
  try {
    run_in_parallel(move_in, transfers);
  } catch (...) {
    for (auto& entry : transfers) {
      for (auto [segment, copy] : entry.second.items) segment->stale = copy && segment->memory;
    }
    insist_on_each(transfers, [](auto& item, Device& on) {
      item.copy ? item.segment->release(on) : item.segment->unmap(on);
    });
    throw;
  }
  for (auto& entry : transfers) {
    for (auto& item : entry.second.items) item.segment->stale = false;
  }
  for (Tag* tag : paused) tag->paused = false;
  return report(transfers);
}

void Heap::drop_backups(const Tags& tags) {
  for (auto& entry : segments_) {
    Segment& segment = entry.second;
    if (!segment.tag->paused && tags.count(segment.tag)) segment.backup.reset();
  }
}

void Heap::prewarm(const Tags& tags) {
  Transfers transfers = plan(those(tags, false), needs_backup);
  pin_for(transfers);
  for (auto& [device, transfer] : transfers) {
    if (device == TY_HOST) continue;
    Device::Scope scope(*transfer.port->device);
    transfer.port->prepare_ring();
  }
}

void Heap::read_backup(const char* address, size_t size, char* target) {
  Segment* segment = find(address);
  if (segment == nullptr) throw Error(TY_INVALID, "This memory is in no tag.");
  auto begin = static_cast<size_t>(address - segment->range.start);
  if (size > segment->range.size - begin) {
    throw Error(TY_INVALID, "The range runs past the end of its segment.");
  }
  if (segment->mapped) {
    Device& on = *port(segment->device).device;
    Device::Scope scope(on);
    if (target) on.read(target, {segment->range.start + begin, size});
    return;
  }
  if (!segment->backup) throw Error(TY_TAG_PAUSED, "This memory is paused, and has no backup.");
  if (target == nullptr && !segment->backup->on_disk()) return;
  std::vector<char> chunk(std::min(kChunk, segment->range.size));
  for (size_t at = begin, end = begin + size; at < end;) {
    size_t offset = at / kChunk * kChunk;
    segment->backup->read(offset, {chunk.data(), std::min(kChunk, segment->range.size - offset)});
    size_t count = std::min(end, offset + kChunk) - at;
    if (target) std::memcpy(target + (at - begin), chunk.data() + (at - offset), count);
    at += count;
  }
}

Report Heap::usage() {
  Tags all;
  for (auto& entry : tags_) all.insert(&entry.second);
  return report(plan(all, [](const Segment&) { return false; }));
}

Device::Memory Heap::gpu_memory(int device) {
  if (device < 0) throw Error(TY_INVALID, "The host is not a GPU.");
  Device& gpu = *port(device).device;
  Device::Scope scope(gpu);
  return *gpu.memory();
}

void Heap::bequeath() noexcept {
  for (auto& entry : segments_) {
    Segment& segment = entry.second;
    if (segment.device != TY_HOST || segment.mapped) continue;
    attempt([&] { segment.map(*port(TY_HOST).device); });
  }
  // Or the parent's backup files would fill the disk for as long as the child lives.
  for (auto& entry : segments_) {
    std::unique_ptr<Backup>& backup = entry.second.backup;
    if (backup && backup->on_disk()) backup.reset();
  }
}

Port& Heap::port(int device) {
  Port& found = ports_[device];
  if (!found.device) {
    found.device = device == TY_HOST ? open_host_device() : open_cuda_device(device);
    if (device != TY_HOST) share_with_new_gpu();
  }
  return found;
}

void Heap::share_with_new_gpu() {
  for (auto& entry : segments_) {
    Segment& segment = entry.second;
    if (!segment.mapped) continue;
    attempt([&] {
      Device& on = *port(segment.device).device;
      Device::Scope scope(on);
      on.share(segment.range);
    });
  }
}

Heap::Transfers Heap::plan(const Tags& tags, bool (*needs_copy)(const Segment&)) {
  Transfers transfers;
  for (auto& entry : segments_) {
    Segment& segment = entry.second;
    if (!tags.count(segment.tag)) continue;
    Transfer& transfer = transfers[segment.device];
    transfer.port = &port(segment.device);
    transfer.items.push_back({&segment, needs_copy(segment)});
  }
  return transfers;
}

size_t Heap::host_room() const { return host_budget_ - std::min(host_budget_, host_bytes()); }

// Adds the segments of read-only tags that have changed since their backups, or may have.
void Heap::choose_copies(Transfers& transfers) {
  for (auto& entry : transfers) {
    Device& on = *entry.second.port->device;
    std::optional<Device::Scope> scope;
    for (auto& [segment, copy] : entry.second.items) {
      if (on.is_host()) segment->unmap(on);  // From here on, a write waits and cannot be lost.
      if (!segment->tag->readonly) continue;
      if (!scope) scope.emplace(on), on.synchronize();
      auto before = std::exchange(segment->checksum, on.checksum(segment->range));
      if (!before || before != segment->checksum) segment->backup.reset();
      copy = needs_backup(*segment);
    }
  }
}

void Heap::pin_for(const Transfers& transfers) {
  size_t wanted = 0;
  for (auto& entry : transfers) {
    for (auto [segment, copy] : entry.second.items) {
      if (!copy || backup_kind(*segment) != TY_BACKUP_HOST) continue;
      size_t with_it = wanted + segment->range.size;
      if (with_it <= pinned_.available() + host_room()) wanted = with_it;
    }
    if (wanted > pinned_.available()) {
      pinned_.grow(*entry.second.port->device, wanted - pinned_.available());
      wanted = std::min(wanted, pinned_.available());
    }
  }
}

void Heap::make_backups(Transfers& transfers) {
  pin_for(transfers);
  for (auto& entry : transfers) {
    // One file for each tag, so that resuming a tag frees its share of the disk.
    std::map<Tag*, std::shared_ptr<BackupFile>> files;
    for (auto [segment, copy] : entry.second.items) {
      if (!copy) continue;
      size_t size = segment->range.size;
      ty_backup kind = backup_kind(*segment);
      if (kind == TY_BACKUP_HOST && size <= pinned_.available()) {
        segment->backup = make_pinned_backup(pinned_, size);
      } else if (kind == TY_BACKUP_PAGEABLE && size <= host_room()) {
        segment->backup = entry.first == TY_HOST
                              ? make_backup_in_place(pageable_bytes_, segment->range)
                              : make_pageable_backup(pageable_bytes_, size);
      } else {
        std::shared_ptr<BackupFile>& file = files[segment->tag];
        if (!file) file = open_backup_file(backup_dir_);
        segment->backup = make_disk_backup(file, size);
      }
    }
  }
}

void Heap::check_room(int device, size_t size) {
  if (device == TY_HOST) return;
  size_t free = gpu_memory(device).free;
  if (size <= free && margin_ <= free - size) return;
  std::string margin = margin_ ? " and a margin of " + mebibytes(margin_) : "";
  throw Error(TY_OUT_OF_MEMORY, "GPU " + std::to_string(device) + " has " + mebibytes(free) +
                                    " free, too little for " + mebibytes(size) + margin + ".");
}

Report Heap::report(const Transfers& transfers) {
  Report report;
  for (auto& [device, transfer] : transfers) {
    std::map<Tag*, ty_row> rows;
    for (auto [segment, copy] : transfer.items) {
      ty_row& row = rows[segment->tag];
      size_t size = segment->range.size;
      row.tag = segment->tag->name.c_str();
      row.device = device;
      row.segments += 1;
      (segment->memory ? row.resident_bytes : row.paused_bytes) += size;
      if (copy) row.moved_bytes += size;
      if (!segment->backup) continue;
      (segment->backup->on_disk() ? row.disk_backup_bytes : row.host_backup_bytes) += size;
      if (copy) row.copied_bytes += size;
    }
    for (auto& entry : rows) report.rows.push_back(entry.second);
    // Devices work side by side, so the slowest sets the time.
    report.sync_seconds = std::max(report.sync_seconds, transfer.sync_seconds);
    report.copy_seconds = std::max(report.copy_seconds, transfer.copy_seconds);
    report.map_seconds = std::max(report.map_seconds, transfer.map_seconds);
  }
  return report;
}

}  // namespace tensoryard
