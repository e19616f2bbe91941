#include "io/file_identity.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "base/errors.h"
#include "order/permute.h"

namespace torchshards {
namespace {

constexpr uint64_t kProbeBytes = 4096;

DataError unreadable(const std::string& path, const std::string& cause) {
  return DataError(path + ": cannot be read (" + cause +
                   "). Check that the file is there and readable, then open it again.");
}

}  // namespace

std::vector<uint64_t> probe_offsets(uint64_t size, uint32_t probes) {
  const uint64_t pages = (size + kProbeBytes - 1) / kProbeBytes;
  std::vector<uint64_t> offsets(std::min<uint64_t>(pages, probes));
  for (uint64_t i = 1; i < offsets.size(); ++i) {
    offsets[i] = static_cast<uint64_t>(uint128{pages - 1} * i / (offsets.size() - 1)) * kProbeBytes;
  }
  return offsets;
}

uint64_t add_to_sample(uint64_t hash, const char* probe, size_t size) {
  for (size_t at = 0; at < size; at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, probe + at, std::min<size_t>(8, size - at));
    hash = splitmix64(hash ^ word);
  }
  return hash;
}

size_t descriptor_limit() {
  rlimit limit;
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : 256;
}

OpenFile::OpenFile(const std::string& path)
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) throw unreadable(path, describe_errno(errno));
}

OpenFile::~OpenFile() { close(descriptor_); }

FileIdentity OpenFile::size_and_stamp() const {
  struct stat status;
  if (fstat(descriptor_, &status) != 0) throw unreadable(path_, describe_errno(errno));
  if (!S_ISREG(status.st_mode)) throw unreadable(path_, "not a regular file");
  uint64_t stamp = status.st_ino;
  for (const timespec& time : {status.st_mtim, status.st_ctim}) {
    stamp = derive_key(derive_key(stamp, time.tv_sec), time.tv_nsec);
  }
  return {static_cast<uint64_t>(status.st_size), stamp};
}

bool OpenFile::read(uint64_t offset, uint64_t size, void* out) const {
  for (uint64_t done = 0; done < size;) {
    const ssize_t got = pread(descriptor_, static_cast<char*>(out) + done, size - done,
                              static_cast<off_t>(offset + done));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw unreadable(path_, describe_errno(errno));
    if (got == 0) return false;
    done += static_cast<uint64_t>(got);
  }
  return true;
}

void OpenFile::hint(uint64_t offset, uint64_t size) const {
  for (uint64_t done = 0; done < size; done += kHintBytes) {
    posix_fadvise(descriptor_, static_cast<off_t>(offset + done),
                  static_cast<off_t>(done ? std::min(kHintBytes, size - done) : size),
                  POSIX_FADV_WILLNEED);
  }
}

void OpenFile::load(uint64_t offset, uint64_t size) const {
  // Where the kernel's read-ahead is off, a read with no hint before it takes a page at a time.
  hint(offset, size);
  // The copy is thrown away, so all of it goes to one small buffer that stays in the CPU's cache.
  char discarded[32 << 10];
  for (uint64_t done = 0; done < size;) {
    iovec parts[32];
    int count = 0;
    for (uint64_t at = done; at < size && count < 32; at += sizeof discarded) {
      parts[count++] = {discarded, std::min<uint64_t>(sizeof discarded, size - at)};
    }
    const ssize_t got = preadv(descriptor_, parts, count, static_cast<off_t>(offset + done));
    if (got <= 0) return;  // Whoever needs the bytes will find out why.
    done += static_cast<uint64_t>(got);
  }
}

FileIdentity OpenFile::identify(uint32_t probes) const {
  const FileIdentity now = size_and_stamp();
  return {now.size, now.stamp, sample(now.size, probes), probes};
}

FileIdentity OpenFile::check_unchanged(const FileIdentity& expected) const {
  const FileIdentity now = size_and_stamp();
  const char* way_out = ". Restore the file, or open the corpus again to read the new one.";
  if (now.size != expected.size) {
    throw DataError(path_ + ": had " + std::to_string(expected.size) +
                    " bytes when the corpus was opened and has " + std::to_string(now.size) +
                    " now" + way_out);
  }
  if (now.stamp != expected.stamp && sample(now.size, expected.probes) != expected.sample) {
    throw DataError(path_ + ": its content changed after the corpus was opened" + way_out);
  }
  return {now.size, now.stamp, expected.sample, expected.probes};
}

uint64_t OpenFile::sample(uint64_t size, uint32_t probes) const {
  const std::vector<uint64_t> offsets = probe_offsets(size, probes);
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
  for (uint64_t offset : offsets) {
    posix_fadvise(descriptor_, static_cast<off_t>(offset), kProbeBytes, POSIX_FADV_WILLNEED);
  }
  uint64_t hash = size;
  for (uint64_t offset : offsets) {
    char probe[kProbeBytes];
    const uint64_t wanted = std::min(kProbeBytes, size - offset);
    if (!read(offset, wanted, probe)) throw unreadable(path_, "it is being shortened");
    hash = add_to_sample(hash, probe, wanted);
  }
  return hash;
}

}  // namespace torchshards
