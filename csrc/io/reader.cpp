#include "io/reader.h"

#include <utility>

#include "base/errors.h"
#include "io/mapped_file.h"

namespace torchshards {

Reader::Reader(int capacity_bits) : kept_(size_t{1} << capacity_bits) { refresh(); }

void Reader::refresh() {
  install_bus_handler();
  ++refreshes_;
  end_borrows();
  const uint64_t evictions = mapping_evictions();
  if (std::exchange(evictions_seen_, evictions) == evictions) return;
  for (KeptMapping& kept : kept_) kept = {};
}

void Reader::advise(const File& file, uint64_t offset, uint64_t size) {
  if (size == 0) return;
  check_bounds(file, offset, size);
  if (file.reads() && advice_.take_over && advice_.take_over(file, offset, size)) return;
  file.advise(offset, size, advice_);
}

void Reader::replace(KeptMapping& kept, const File& file) {
  View whole = file.view(0, file.size(), nullptr);
  if (kept.borrowed_at == refreshes_) borrowed_.push_back(std::move(kept.mapping));
  kept = {file.serial(), std::move(whole.mapping)};
}

Reader::Borrowed Reader::borrow_view(const File& file, uint64_t offset, uint64_t size) {
  View view = file.view(offset, size, nullptr);
  if (!view.mapping) return {nullptr, nullptr};
  borrowed_.push_back(std::move(view.mapping));
  return {borrowed_.back().get(), view.bytes};
}

void Reader::read_once(const File& file, uint64_t offset, uint64_t size,
                       const std::function<void(const uint8_t*)>& use) {
  std::unique_ptr<uint8_t[]> buffer;
  const MakeBuffer make_buffer = [&] {
    buffer.reset(new uint8_t[size]);
    return buffer.get();
  };
  const View view = file.view(offset, size, &make_buffer);
  if (!view.bytes) throw_damaged(file, offset);
  if (!view.mapping) return use(view.bytes);
  if (!view.mapping->read_guarded([&] { use(view.bytes); })) throw_damaged(file, offset);
}

void Reader::throw_damaged(const File& file, uint64_t offset) {
  file.invalidate();
  throw DataError(file.name() + ": reading at byte " + std::to_string(offset) +
                  " failed: the file was shortened or overwritten while in use, or its disk "
                  "failed. Restore the file.");
}

void Reader::throw_outside(const File& file, uint64_t offset) {
  throw DataError(file.name() + ": a read at byte " + std::to_string(offset) + " runs past its " +
                  std::to_string(file.size()) + " bytes. Restore the file and its index.");
}

}  // namespace torchshards
