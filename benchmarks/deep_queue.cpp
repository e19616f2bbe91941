// What the disk gives to random reads with many in flight, past the page cache.
// Takes a file, the size of a read, how many to keep in flight and how many to make. Prints MB/s.
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

int main(int count, char** arguments) {
  if (count != 5) return 2;
  const int file = open(arguments[1], O_RDONLY | O_DIRECT);
  const long size = atol(arguments[2]), depth = atol(arguments[3]), reads = atol(arguments[4]);
  aio_context_t context = 0;
  if (file < 0 || syscall(SYS_io_setup, depth, &context) != 0) return 1;
  const long blocks = lseek(file, 0, SEEK_END) / size;
  char* memory = static_cast<char*>(std::aligned_alloc(4096, depth * size));
  std::mt19937_64 random(std::random_device{}());
  std::vector<iocb> requests(depth);
  std::vector<iocb*> idle;
  std::vector<io_event> events(depth);
  for (long i = 0; i < depth; ++i) {
    requests[i].aio_fildes = file;
    requests[i].aio_buf = reinterpret_cast<uintptr_t>(memory + i * size);
    requests[i].aio_nbytes = size;
    idle.push_back(&requests[i]);
  }

  const auto start = std::chrono::steady_clock::now();
  long done = 0;
  while (done < reads) {
    for (iocb* request : idle) request->aio_offset = random() % blocks * size;
    if (syscall(SYS_io_submit, context, idle.size(), idle.data()) != long(idle.size())) return 1;
    const long finished = syscall(SYS_io_getevents, context, 1, depth, events.data(), nullptr);
    idle.clear();
    for (long i = 0; i < finished; ++i, ++done) {
      if (events[i].res != size) return 1;
      idle.push_back(reinterpret_cast<iocb*>(events[i].obj));
    }
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::printf("%f\n", done * size / 1e6 / seconds.count());
}
