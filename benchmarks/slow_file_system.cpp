// A simulated shared file system: a read-only FUSE view of a folder, in which every request waits
// for a fixed time. Requests overlap freely, so the only limit on bandwidth is the CPU.
// slow_file_system.py builds and mounts it.
//
//   slow_file_system FOLDER MOUNT_POINT MICROSECONDS KERNEL_READS_AHEAD COUNTS_FILE
//
// COUNTS_FILE holds a uint64 for each Counter, and other processes may map it to watch them.
#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <fcntl.h>
#include <fuse.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

namespace {

enum Counter { kLookUps, kOpens, kReads, kBytes, kCounters };

int folder, microseconds;
bool kernel_reads_ahead;
std::atomic<uint64_t>* counts;

void serve_slowly(Counter request) {
  ++counts[request];
  if (microseconds) usleep(microseconds);
}

const char* relative(const char* path) { return path[1] ? path + 1 : "."; }

fuse_operations operations() {
  fuse_operations served = {};
  served.init = [](fuse_conn_info* kernel, fuse_config* config) -> void* {
    kernel->max_background = kernel->congestion_threshold = 256;
    kernel->want &= ~FUSE_CAP_AUTO_INVAL_DATA;
    if (!kernel_reads_ahead) kernel->max_readahead = 0;
    // As a network file system's client does, the kernel keeps pages and attributes for a while.
    config->kernel_cache = config->use_ino = 1;
    config->attr_timeout = config->entry_timeout = config->negative_timeout = 60;
    return nullptr;
  };
  served.getattr = [](const char* path, struct stat* status, fuse_file_info*) {
    serve_slowly(kLookUps);
    return fstatat(folder, relative(path), status, 0) == 0 ? 0 : -errno;
  };
  served.statfs = [](const char*, struct statvfs* status) {
    serve_slowly(kLookUps);
    return fstatvfs(folder, status) == 0 ? 0 : -errno;
  };
  served.readdir = [](const char* path, void* listing, fuse_fill_dir_t add, off_t, fuse_file_info*,
                      fuse_readdir_flags) {
    serve_slowly(kLookUps);
    DIR* entries = fdopendir(openat(folder, relative(path), O_RDONLY | O_DIRECTORY));
    if (!entries) return -errno;
    while (const dirent* entry = readdir(entries)) add(listing, entry->d_name, nullptr, 0, {});
    return closedir(entries);
  };
  served.open = [](const char* path, fuse_file_info* file) {
    serve_slowly(kOpens);
    const int descriptor = openat(folder, relative(path), O_RDONLY);
    if (descriptor < 0) return -errno;
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
    file->fh = descriptor;
    return 0;
  };
  served.read = [](const char*, char* out, size_t size, off_t offset, fuse_file_info* file) {
    serve_slowly(kReads);
    const ssize_t count = pread(static_cast<int>(file->fh), out, size, offset);
    if (count < 0) return -errno;
    counts[kBytes] += count;
    return static_cast<int>(count);
  };
  served.release = [](const char*, fuse_file_info* file) {
    return close(static_cast<int>(file->fh));
  };
  return served;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 6) return std::fputs("see the top of slow_file_system.cpp\n", stderr), 2;
  folder = open(arguments[1], O_RDONLY | O_DIRECTORY);
  void* shared = mmap(nullptr, kCounters * sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED,
                      open(arguments[5], O_RDWR), 0);
  if (folder < 0 || shared == MAP_FAILED) return std::perror("slow_file_system"), 1;
  counts = static_cast<std::atomic<uint64_t>*>(shared);
  microseconds = std::atoi(arguments[3]);
  kernel_reads_ahead = std::atoi(arguments[4]);

  char options[] = "-oro,max_threads=256";
  char* fuse_arguments[] = {arguments[0], arguments[2], options};
  const fuse_operations served = operations();
  return fuse_main(3, fuse_arguments, &served, nullptr);
}
