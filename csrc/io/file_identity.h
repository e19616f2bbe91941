// What a file was when the corpus was opened, so that a later change to it is noticed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace torchshards {

struct FileIdentity {
  uint64_t size = 0;
  // A hash of the inode number and the file's times. While it stays the same, so does the content.
  uint64_t stamp = 0;
  // A hash of `probes` evenly spaced ranges of 4 KiB. It is part of saved loader states.
  uint64_t sample = 0;
  uint32_t probes = 0;
};

// Where a sample's probes start. They cover all of a small file, and both ends of a large one.
std::vector<uint64_t> probe_offsets(uint64_t size, uint32_t probes);
// Adds one probe's bytes to a sample, whose first value is the file's size.
uint64_t add_to_sample(uint64_t hash, const char* probe, size_t size);

// A regular file, open for reading until the end of the scope.
class OpenFile {
 public:
  explicit OpenFile(const std::string& path);
  ~OpenFile();
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  int descriptor() const { return descriptor_; }
  uint64_t size() const { return size_and_stamp().size; }
  bool read(uint64_t offset, uint64_t size, void* out) const;  // false if the file ends first
  FileIdentity identify(uint32_t probes) const;
  // Throws unless the content is that of `expected`. A file that was only touched passes.
  void check_unchanged(const FileIdentity& expected) const;

 private:
  FileIdentity size_and_stamp() const;
  uint64_t sample(uint64_t size, uint32_t probes) const;

  std::string path_;
  int descriptor_;
};

}  // namespace torchshards
