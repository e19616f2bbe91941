#include "io/known_file.h"

#include <fcntl.h>
#include <pthread.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "base/errors.h"

namespace torchshards {
namespace {

constexpr uint32_t kProbesAtFirstUse = 3;

// The mutex guards `open_files`, and the mutable members of every KnownFile.
struct KnownFiles {
  std::mutex mutex;
  std::deque<const KnownFile*> open_files;  // oldest first
};

// It is never destroyed, because reader threads may still run while the process exits.
KnownFiles* const known_files = [] {
  const auto unlock = [] { known_files->mutex.unlock(); };
  pthread_atfork([] { known_files->mutex.lock(); }, unlock, unlock);
  return new KnownFiles;
}();

}  // namespace

KnownFile::KnownFile(std::string path, FileIdentity identity)
    : path_(std::move(path)), size_(identity.size), identity_(identity) {}

KnownFile::KnownFile(std::string path, uint64_t stated_size)
    : path_(std::move(path)), size_(stated_size), is_only_stated_(true) {}

void KnownFile::check(const OpenFile& opened) const { checked_identity(opened); }

uint64_t KnownFile::sample(uint32_t probes) const {
  if (const auto known = identity(); known && known->probes == probes) return known->sample;
  const OpenFile opened(path_);
  const FileIdentity sampled = opened.identify(probes);
  if (checked_identity(opened).probes < probes) remember(sampled);
  return sampled.sample;
}

void KnownFile::forget() const {
  const std::lock_guard lock(known_files->mutex);
  if (is_only_stated_) identity_.reset();
}

FileIdentity KnownFile::checked_identity(const OpenFile& opened) const {
  const std::optional<FileIdentity> known = identity();
  const FileIdentity now =
      known ? opened.check_unchanged(*known) : opened.identify(kProbesAtFirstUse);
  if (now.size != size_) {
    throw DataError(path_ + ": has " + std::to_string(now.size) +
                    " bytes, but its manifest describes " + std::to_string(size_) +
                    ". One of them is cut short or out of date: restore it.");
  }
  if (!known || known->stamp != now.stamp) remember(now);
  return now;
}

std::optional<FileIdentity> KnownFile::identity() const {
  const std::lock_guard lock(known_files->mutex);
  return identity_;
}

void KnownFile::remember(const FileIdentity& identity) const {
  const std::lock_guard lock(known_files->mutex);
  identity_ = identity;
}

std::shared_ptr<const OpenFile> KnownFile::open() const {
  {
    const std::lock_guard lock(known_files->mutex);
    if (opened_) return opened_;
  }
  // Opening and closing may wait for a server, so neither is done under the lock.
  const auto opened = std::make_shared<const OpenFile>(path_);
  posix_fadvise(opened->descriptor(), 0, 0, POSIX_FADV_RANDOM);
  const size_t most_open = std::clamp<size_t>(descriptor_limit() / 8, 1, 1024);
  std::shared_ptr<const OpenFile> oldest;
  const std::lock_guard lock(known_files->mutex);
  if (opened_) return opened_;
  auto& open_files = known_files->open_files;
  if (open_files.size() >= most_open) {
    oldest = std::move(open_files.front()->opened_);
    open_files.pop_front();
  }
  open_files.push_back(this);
  return opened_ = opened;
}

void KnownFile::close() const {
  std::shared_ptr<const OpenFile> opened;
  const std::lock_guard lock(known_files->mutex);
  auto& open_files = known_files->open_files;
  if ((opened = std::move(opened_))) {
    open_files.erase(std::find(open_files.begin(), open_files.end(), this));
  }
}

}  // namespace torchshards
