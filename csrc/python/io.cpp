// Bindings of files, local and remote, and of their indexes and shards.
#include <sys/mman.h>

#include "io/checked_file.h"
#include "io/mapped_file.h"
#include "io/piece_checksums.h"
#include "python/binding.h"
#include "tokens/shard.h"

namespace torchshards {
namespace {

std::shared_ptr<const void> keep_alive(py::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            py::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

std::vector<Bytes> bytes_of_each(const py::sequence& buffers) {
  std::vector<Bytes> places;
  for (const py::handle buffer : buffers) places.push_back(bytes_of(buffer));
  return places;
}

void bind_pieces(py::module_& module) {
  module.def("next_piece", [] {
    const PieceId piece = make_without_gil(pieces::next_request);
    return std::pair(piece.handle, piece.number);
  });
  module.def("finish_piece", [](uint64_t handle, uint64_t number, std::string error) {
    pieces::finish({handle, number}, std::move(error));
  });
  // The caller keeps the buffers alive until withdraw_piece has returned true.
  module.def("supply_piece", [](uint64_t handle, uint64_t number, const py::sequence& buffers) {
    pieces::supply({handle, number}, bytes_of_each(buffers));
  });
  module.def("withdraw_piece",
             [](uint64_t handle, uint64_t number) { return pieces::withdraw({handle, number}); });
  module.def("unmap_idle_pieces",
             [](bool wait) { without_gil([&] { pieces::unmap_idle(wait); }); });
  module.def("size_with_checksums", size_with_checksums);
  module.def(
      "piece_checksums", [](const std::string& prefix, uint64_t number, const py::sequence& parts) {
        const std::vector<Bytes> places = bytes_of_each(parts);
        return py::bytes(make_without_gil(
            [&] { return stripe_checksums(checksum_seed(prefix, number), kStripeBytes, places); }));
      });
  module.attr("CHECKSUM_BLOCK_BYTES") = kChecksumBlockBytes;
  module.def("block_checksums", [](const py::sequence& parts) {
    const std::vector<Bytes> places = bytes_of_each(parts);
    return py::bytes(
        make_without_gil([&] { return stripe_checksums(0, kChecksumBlockBytes, places); }));
  });
  module.def("probe_offsets", probe_offsets);
  module.def("sample_of", [](uint64_t size, const std::vector<std::string>& probes) {
    uint64_t hash = size;
    for (const std::string& probe : probes) hash = add_to_sample(hash, probe.data(), probe.size());
    return hash;
  });
}

void bind_indexes(py::module_& module) {
  py::class_<Index, std::shared_ptr<Index>>(module, "Index")
      .def_static("of_ends", [](std::shared_ptr<File> file) { return make_ends_index(file); })
      .def_static("of_some_ends",
                  [](std::shared_ptr<File> file, uint64_t first, uint64_t count) {
                    return make_ends_index(file, Range{first, count});
                  })
      .def_static("listed",
                  [](std::string name, const Numbers& ends) {
                    return make_listed_index(std::move(name), to_vector(ends));
                  })
      .def_static("of_sequences",
                  [](std::shared_ptr<File> file, uint64_t sequences, uint64_t documents,
                     uint64_t lengths_at, uint64_t starts_at, uint64_t table_at, uint32_t width) {
                    return make_sequence_index(
                        file, {sequences, documents, lengths_at, starts_at, table_at, width});
                  });
}

}  // namespace

void bind_files(py::module_& module) {
  bind_pieces(module);
  py::class_<FileIdentity>(module, "FileIdentity")
      .def_readonly("size", &FileIdentity::size)
      .def_readonly("stamp", &FileIdentity::stamp)
      .def_readonly("sample", &FileIdentity::sample);
  module.def("identify", [](const std::string& path, uint32_t probes) {
    FileIdentity identity;
    without_gil([&] { identity = OpenFile(path).identify(probes); });
    return identity;
  });
  module.def("check_unchanged", [](const std::string& path, const FileIdentity& identity) {
    without_gil([&] { OpenFile(path).check_unchanged(identity); });
  });
  // Keeps a file's flock without using up a descriptor. A mapping holds the file open, and so keeps
  // the lock, after the descriptor is closed.
  module.def("hold_open", [](int descriptor) {
    void* page = mmap(nullptr, 1, PROT_NONE, MAP_SHARED, descriptor, 0);
    if (page == MAP_FAILED) {
      PyErr_SetFromErrno(PyExc_OSError);
      throw py::error_already_set();
    }
    return py::capsule(page, [](void* held) { munmap(held, 1); });
  });
  module.def("mapping_budget", mapping_budget);
  module.def("set_mapping_budget", set_mapping_budget);

  py::class_<KnownFile, std::shared_ptr<KnownFile>>(module, "KnownFile")
      .def(py::init<std::string, FileIdentity>())
      .def(py::init<std::string, uint64_t>())
      .def_property_readonly("size", &KnownFile::size)
      .def("sample", [](const KnownFile& file, uint32_t probes) {
        return make_without_gil([&] { return file.sample(probes); });
      });
  py::enum_<Reads>(module, "Reads")
      .value("hinted", Reads::kHinted)
      .value("explicit", Reads::kExplicit)
      .value("unmapped", Reads::kUnmapped);
  py::enum_<FileChecks::Blocks>(module, "CheckedBlocks")
      .value("at_the_ends", FileChecks::Blocks::kAtTheEnds)
      .value("once", FileChecks::Blocks::kOnce)
      .value("always", FileChecks::Blocks::kAlways);
  py::class_<File, std::shared_ptr<File>>(module, "File")
      .def(py::init([](std::shared_ptr<KnownFile> file, bool scattered, Reads reads) {
        require(file != nullptr, "a file is needed");
        if (reads == Reads::kUnmapped) return make_unmapped_file(file);
        return make_mapped_file(file, scattered ? Access::kScattered : Access::kDense, reads);
      }))
      .def_property_readonly("size", &File::size)
      .def("checked",
           [](std::shared_ptr<File> file, uint64_t size, std::shared_ptr<File> table,
              uint64_t table_offset, FileChecks::Blocks blocks, std::string sha256,
              std::string way_out) {
             return make_checked_file(file, size, {table, table_offset, blocks, sha256, way_out});
           })
      .def("read",
           [](const File& file, uint64_t offset, uint32_t size) {
             require(offset <= file.size() && size <= file.size() - offset,
                     "past the end of the file");
             std::string bytes(size, 0);
             without_gil([&] {
               Reader().read(file, offset, size,
                             [&](const uint8_t* from) { std::memcpy(bytes.data(), from, size); });
             });
             return py::bytes(bytes);
           })
      .def_static("pinned", make_pinned_file)
      .def_static("remote",
                  [](std::string name, std::string prefix, uint64_t size, uint64_t stride,
                     uint64_t overlap, uint64_t handle) {
                    return make_fetched_file(name, Pieces{prefix, size, stride, overlap, handle});
                  })
      .def_static("in_memory", [](const std::string& name, const py::array& array) {
        require(array.flags() & py::array::c_style, "the array must be contiguous");
        return make_memory_file(name, array.data(), array.nbytes(), keep_alive(array));
      });

  bind_indexes(module);
  py::class_<Shard>(module, "Shard")
      .def(py::init([](std::shared_ptr<File> file, uint32_t width, bool is_signed,
                       const Numbers& run_offsets, const Numbers& run_tokens,
                       std::shared_ptr<Index> index, uint64_t block_bytes) {
        return Shard(file, {width, is_signed}, to_vector(run_offsets), to_vector(run_tokens), index,
                     block_bytes);
      }))
      .def("add_loss_mask",
           [](Shard& shard, std::shared_ptr<File> file, uint32_t item_bits, bool are_labels,
              const Numbers& run_bits, const Numbers& run_tokens) {
             shard.add_loss_mask(std::make_shared<LossMask>(
                 file, item_bits, are_labels, to_vector(run_bits), to_vector(run_tokens)));
           });
}

}  // namespace torchshards
