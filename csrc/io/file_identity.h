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

// One hint reads at most the device's read-ahead size, which can be as small as this. So a larger
// range is hinted whole, which gives larger requests where they are allowed, and then in parts.
constexpr uint64_t kHintBytes = 128 << 10;

size_t descriptor_limit();  // how many files this process may have open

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
  // Asks the kernel to read these bytes into the page cache. Some file systems ignore that.
  void hint(uint64_t offset, uint64_t size) const;
  // Reads them into the page cache on any file system, and waits for that.
  void load(uint64_t offset, uint64_t size) const;
  // Throws unless the content is that of `expected`. A file that was only touched passes, and the
  // result has its new stamp.
  FileIdentity check_unchanged(const FileIdentity& expected) const;

 private:
  FileIdentity size_and_stamp() const;
  uint64_t sample(uint64_t size, uint32_t probes) const;

  std::string path_;
  int descriptor_;
};

}  // namespace torchshards
