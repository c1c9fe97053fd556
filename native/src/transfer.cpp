#include "transfer.h"

#include <algorithm>
#include <chrono>
#include <deque>

#include "error.h"

namespace tensoryard {
namespace {

// The GPU fills or empties some slots of the ring while the CPU works on another.
constexpr size_t kSlots = 4;
constexpr size_t kSlotSize = 4 * kChunk;
// Segments are unmapped in batches of this size while later ones are still being copied.
constexpr size_t kBatchSize = size_t{256} << 20;

class Stopwatch {
 public:
  explicit Stopwatch(double& total) : total_(total), start_(std::chrono::steady_clock::now()) {}
  ~Stopwatch() {
    total_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  double& total_;
  std::chrono::steady_clock::time_point start_;
};

template <typename Action>
void for_each_part(Range range, size_t part_size, Action action) {
  for (size_t offset = 0; offset < range.size; offset += part_size) {
    action(offset, Range{range.start + offset, std::min(part_size, range.size - offset)});
  }
}

void write_chunks(Backup& backup, size_t offset, Range source) {
  for_each_part(source, kChunk, [&](size_t at, Range chunk) { backup.write(offset + at, chunk); });
}

void read_chunks(const Backup& backup, size_t offset, Range target) {
  for_each_part(target, kChunk, [&](size_t at, Range chunk) { backup.read(offset + at, chunk); });
}

// Fences 0 to kSlots - 1 belong to the ring's slots.
class Ring {
 public:
  explicit Ring(Port& port) : port_(port), device_(*port.device) {}

  void save(Segment& segment) {
    for_each_part(segment.range, kSlotSize, [&](size_t offset, Range part) {
      Range slot = next_slot(part.size);
      device_.copy_to_host(slot.start, part);
      launch(segment.backup.get(), offset, slot);
    });
  }

  void restore(Segment& segment) {
    for_each_part(segment.range, kSlotSize, [&](size_t offset, Range part) {
      Range slot = next_slot(part.size);
      read_chunks(*segment.backup, offset, slot);
      device_.copy_from_host(part, slot.start);
      launch(nullptr, offset, slot);
    });
  }

  void drain() {
    while (!flights_.empty()) land();
  }

 private:
  struct Flight {
    size_t fence;
    Backup* destination;  // null on the way to the device
    size_t offset;
    Range slot;
  };

  Range next_slot(size_t size) {
    port_.prepare_ring();
    if (flights_.size() == kSlots) land();
    return {port_.ring + launched_ % kSlots * kSlotSize, size};
  }
  void launch(Backup* destination, size_t offset, Range slot) {
    size_t fence = launched_++ % kSlots;
    device_.mark(fence);
    flights_.push_back({fence, destination, offset, slot});
  }
  void land() {
    Flight flight = flights_.front();
    flights_.pop_front();
    device_.wait(flight.fence);
    if (flight.destination) write_chunks(*flight.destination, flight.offset, flight.slot);
  }

  Port& port_;
  Device& device_;
  std::deque<Flight> flights_;
  size_t launched_ = 0;
};

template <typename Copy>
void for_each_pinned_piece(const Segment& segment, Copy copy) {
  char* position = segment.range.start;
  for (Range piece : segment.backup->pinned()) {
    copy(Range{position, piece.size}, piece.start);
    position += piece.size;
  }
}

// Returns how many items the queue has dealt with at each fence from kSlots on.
std::vector<size_t> start_saving(Transfer& transfer) {
  Device& device = *transfer.port->device;
  Ring ring(*transfer.port);
  for (auto [segment, copy] : transfer.items) {
    if (!copy || !segment->backup->pinned().empty()) continue;
    device.is_host() ? write_chunks(*segment->backup, 0, segment->range) : ring.save(*segment);
  }
  ring.drain();

  std::vector<size_t> batch_ends;
  size_t done = 0, queued_bytes = 0;
  for (auto [segment, copy] : transfer.items) {
    if (copy) {
      segment->backup->seal();
      for_each_pinned_piece(*segment, [&](Range part, char* host) {
        device.copy_to_host(host, part);
        queued_bytes += part.size;
      });
    }
    if (++done == transfer.items.size() || queued_bytes >= kBatchSize) {
      device.mark(kSlots + batch_ends.size());
      batch_ends.push_back(done);
      queued_bytes = 0;
    }
  }
  return batch_ends;
}

void save_and_unmap(Transfer& transfer) {
  Device& device = *transfer.port->device;
  std::vector<size_t> batch_ends;
  {
    Stopwatch watch(transfer.sync_seconds);
    device.synchronize();
  }
  {
    Stopwatch watch(transfer.copy_seconds);
    batch_ends = start_saving(transfer);
  }
  for (size_t batch = 0, next = 0; batch < batch_ends.size(); ++batch) {
    {
      Stopwatch watch(transfer.copy_seconds);
      device.wait(kSlots + batch);
    }
    Stopwatch watch(transfer.map_seconds);
    for (; next < batch_ends[batch]; ++next) transfer.items[next].segment->unmap(device);
  }
}

// Neighbours share one mapping, as a process may have only so many.
void restore_on_host(Transfer& transfer) {
  Stopwatch watch(transfer.copy_seconds);
  std::vector<Segment*> wanted;
  for (auto [segment, copy] : transfer.items) {
    if (copy && segment->backup && !segment->backup->in_place()) wanted.push_back(segment);
  }
  for (size_t first = 0, end = 0; first < wanted.size(); first = end) {
    Range run{wanted[first]->range.start, 0};
    while (end < wanted.size() && wanted[end]->range.start == run.start + run.size) {
      run.size += wanted[end++]->range.size;
    }
    replace_host_pages(run, [&](char* fresh) {
      for (size_t i = first; i < end; ++i) {
        Range range = wanted[i]->range;
        read_chunks(*wanted[i]->backup, 0, {fresh + (range.start - run.start), range.size});
      }
    });
    for (size_t i = first; i < end; ++i) wanted[i]->memory = Handle{};
  }
}

void map_and_restore(Transfer& transfer) {
  Device& device = *transfer.port->device;
  Ring ring(*transfer.port);
  if (device.is_host()) restore_on_host(transfer);
  for (auto [segment, copy] : transfer.items) {
    {
      Stopwatch watch(transfer.map_seconds);
      segment->map(device);
    }
    if (!copy || device.is_host()) continue;
    Stopwatch watch(transfer.copy_seconds);
    if (!segment->backup) {
      device.zero_fresh(segment->range);
    } else if (!segment->backup->pinned().empty()) {
      for_each_pinned_piece(*segment,
                            [&](Range part, char* host) { device.copy_from_host(part, host); });
    } else {
      ring.restore(*segment);
    }
  }
  Stopwatch watch(transfer.copy_seconds);
  device.finish();
}

void run(void (*work)(Transfer&), Transfer& transfer) {
  Device& device = *transfer.port->device;
  Device::Scope scope(device);
  try {
    work(transfer);
  } catch (...) {
    // The caller is about to free what the queued copies use.
    if (!attempt([&] { device.finish(); })) attempt([&] { device.synchronize(); });
    throw;
  }
}

}  // namespace

void Port::prepare_ring() {
  if (ring == nullptr) ring = device->pin(kSlots * kSlotSize);
}

void move_out(Transfer& transfer) { run(save_and_unmap, transfer); }

void move_in(Transfer& transfer) { run(map_and_restore, transfer); }

}  // namespace tensoryard
