#include "io/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace torchshards {
namespace {

const uint64_t kPageBytes = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
// One madvise() call reads at most the device's read-ahead size, which can be as small as this.
constexpr uint64_t kAdviceBytes = 128 << 10;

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
  const uint64_t end = offset + count;
  for (uint64_t at = offset / kPageBytes * kPageBytes; at < end; at += kAdviceBytes) {
    madvise(const_cast<uint8_t*>(data) + at, std::min(kAdviceBytes, end - at), MADV_WILLNEED);
  }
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
