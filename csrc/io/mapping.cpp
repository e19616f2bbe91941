#include "io/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "io/file_identity.h"

namespace torchshards {
namespace {

const uint64_t kPageBytes = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which older headers lack

void place_canary(Mapping& mapping) {
  const uint64_t last_page = (mapping.size - 1) / kPageBytes * kPageBytes;
  uint64_t end = mapping.size;
  while (end > last_page + 1 && mapping.data[end - 1] == 0) --end;
  mapping.canary_size = std::min<uint64_t>(end - last_page, sizeof mapping.canary);
  mapping.canary_offset = end - mapping.canary_size;
  mapping.canary = mapping.read_canary();
}

void unmap(Mapping* mapping) {
  munmap(const_cast<uint8_t*>(mapping->data), mapping->size);
  delete mapping;
}

}  // namespace

void Mapping::advise(uint64_t offset, uint64_t count) const {
  const uint64_t start = offset / kPageBytes * kPageBytes, end = offset + count;
  for (uint64_t at = start; at < end; at += kHintBytes) {
    madvise(const_cast<uint8_t*>(data) + at, at > start ? std::min(kHintBytes, end - at) : end - at,
            MADV_WILLNEED);
  }
}

void Mapping::read_as_huge_page(uint64_t offset) const {
  // The advice goes to a second mapping of the same bytes, or every row's fault would read as much.
  void* again = mremap(const_cast<uint8_t*>(data) + offset, 0, kHugePageBytes, MREMAP_MAYMOVE);
  if (again == MAP_FAILED) return;
  madvise(again, kHugePageBytes, MADV_RANDOM);
  if (madvise(again, kHugePageBytes, MADV_HUGEPAGE) == 0) madvise(again, kPageBytes, kPopulateRead);
  munmap(again, kHugePageBytes);
}

void Mapping::populate(uint64_t offset, uint64_t count) const {
  const uint64_t start = offset / kPageBytes * kPageBytes;
  if (madvise(const_cast<uint8_t*>(data) + start, offset + count - start, kPopulateRead) == 0)
    return;
  // Before Linux 5.14 there is no such advice. Waiting for the last byte comes close.
  run_guarded(
      [&] { static_cast<void>(*static_cast<const volatile uint8_t*>(data + offset + count - 1)); });
}

std::shared_ptr<const Mapping> map_file(int descriptor, uint64_t size, Access access) {
  void* address = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) return nullptr;
  std::shared_ptr<Mapping> mapping(new Mapping{static_cast<const uint8_t*>(address), size}, unmap);
  if (access == Access::kScattered) madvise(address, size, MADV_RANDOM);
  if (!run_guarded([&] { place_canary(*mapping); })) {
    mapping.reset();
    errno = EIO;
  }
  return mapping;
}

}  // namespace torchshards
