// A local file that must stay what it was when it was first seen, and its open descriptor.
#pragma once

#include <memory>
#include <optional>

#include "io/file_identity.h"

namespace torchshards {

// Any number of threads may use one at once.
class KnownFile {
 public:
  KnownFile(std::string path, FileIdentity identity);
  // A file that only a manifest has vouched for so far. It is identified when it is first opened.
  KnownFile(std::string path, uint64_t stated_size);
  ~KnownFile() { close(); }

  const std::string& path() const { return path_; }
  uint64_t size() const { return size_; }

  // Throws unless `opened` has this file's content. A file that was only touched passes.
  void check(const OpenFile& opened) const;
  // See FileIdentity::sample. Later checks use the largest sample that has been taken.
  uint64_t sample(uint32_t probes) const;
  // If it was identified when it was first opened, that is done again at its next use.
  void forget() const;

  // Opening is a request to a shared file system, so the files that were opened last stay open.
  // They take at most an eighth of the process's descriptors. The result has not been checked.
  std::shared_ptr<const OpenFile> open() const;
  void close() const;

 private:
  FileIdentity checked_identity(const OpenFile& opened) const;
  std::optional<FileIdentity> identity() const;
  void remember(const FileIdentity& identity) const;

  const std::string path_;
  const uint64_t size_;
  const bool is_only_stated_ = false;
  mutable std::optional<FileIdentity> identity_;
  mutable std::shared_ptr<const OpenFile> opened_;
};

}  // namespace torchshards
