// Bindings of files, corpora and rows.
#include <sys/mman.h>

#include "binding.h"
#include "errors.h"
#include "rows.h"

namespace torchshards {
namespace {

// For long work that runs without the GIL, so that Ctrl-C still ends it.
void poll_signals() {
  py::gil_scoped_acquire gil;
  raise_pending_signals();
}

std::shared_ptr<const void> keep_alive(py::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            py::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

void bind_files(py::module_& module) {
  py::class_<FileIdentity>(module, "FileIdentity")
      .def_readonly("size", &FileIdentity::size)
      .def_readonly("sample", &FileIdentity::sample);
  module.def("identify", [](const std::string& path, uint32_t probes) {
    FileIdentity identity;
    without_gil([&] { identity = OpenFile(path).identify(probes); });
    return identity;
  });
  // A mapping keeps the open file, and so its flock, after the descriptor is closed.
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

  py::class_<File, std::shared_ptr<File>>(module, "File")
      .def(py::init([](const std::string& path, const FileIdentity& identity, bool scattered) {
             return std::make_shared<File>(path, identity,
                                           scattered ? Access::kScattered : Access::kDense);
           }),
           py::arg("path"), py::arg("identity"), py::arg("scattered"))
      .def_static("in_memory", [](const std::string& name, const py::array& array) {
        require(array.flags() & py::array::c_style, "the array must be contiguous");
        return std::make_shared<File>(name, array.data(), array.nbytes(), keep_alive(array));
      });

  py::class_<Shard>(module, "Shard")
      .def(py::init([](std::shared_ptr<File> file, uint32_t width, const Numbers& run_offsets,
                       const Numbers& run_tokens, std::shared_ptr<File> ends) {
        return Shard(file, width, to_vector(run_offsets), to_vector(run_tokens), ends);
      }));
}

py::array read_tokens(const Corpus& corpus, uint64_t start, uint64_t count) {
  require(count <= corpus.num_tokens(), "more tokens than the corpus holds");
  py::array tokens(py::dtype(corpus.width() == 2 ? "<u2" : "<u4"),
                   py::array::ShapeContainer{count});
  auto* out = static_cast<uint8_t*>(tokens.mutable_data());
  without_gil([&] {
    constexpr uint64_t kChunk = 1 << 22;
    for (uint64_t done = 0; done < count; done += kChunk) {
      if (done) poll_signals();
      Reader reader;
      corpus.advise(reader, {start + done, std::min(2 * kChunk, count - done)});
      corpus.copy(reader, {start + done, std::min(kChunk, count - done)},
                  out + done * corpus.width(), corpus.width());
    }
  });
  return tokens;
}

Numbers read_document_starts(const Corpus& corpus, uint64_t first, uint64_t count) {
  require(count <= corpus.num_documents(), "more documents than the corpus holds");
  Numbers starts(static_cast<py::ssize_t>(count + 1));
  uint64_t* out = starts.mutable_data();
  without_gil([&] {
    Reader reader;
    corpus.document_starts(reader, {first, count}, out);
  });
  return starts;
}

template <class Make>
auto make_without_gil(Make&& make) {
  decltype(make()) made;
  without_gil([&] { made = make(); });
  return made;
}

void bind_rows(py::module_& module) {
  py::class_<Prompt>(module, "Prompt")
      .def(py::init<uint32_t, uint32_t, uint32_t, bool>(), py::arg("shortest"), py::arg("longest"),
           py::arg("min_completion"), py::arg("masked"));

  py::class_<Rows, std::shared_ptr<Rows>>(module, "Rows")
      .def_property_readonly("size", &Rows::size)
      .def_property_readonly("num_tokens", &Rows::num_tokens)
      .def("pieces", [](const Rows& rows, uint64_t row) {
        require(row < rows.size(), "row number out of range");
        Reader reader;
        std::vector<Piece> pieces;
        rows.locate(reader, row, pieces);
        std::vector<std::pair<uint64_t, uint64_t>> ranges;
        for (const Piece& piece : pieces)
          ranges.emplace_back(piece.tokens.start, piece.tokens.count);
        return ranges;
      });
  module.def("windows", [](std::shared_ptr<Corpus> corpus, uint32_t length, int64_t pad_id,
                           bool across) { return make_windows(corpus, {length, pad_id}, across); });
  module.def("padded", [](std::shared_ptr<Corpus> corpus, uint32_t length, int64_t pad_id,
                          bool split, uint64_t min_length, uint32_t trim, const Prompt& prompt) {
    return make_without_gil([&] {
      return make_padded(corpus, {length, pad_id, trim, prompt}, split, min_length, poll_signals);
    });
  });
  module.def("packed", [](std::shared_ptr<Corpus> corpus, uint32_t length, int64_t pad_id) {
    return make_without_gil([&] { return make_packed(corpus, {length, pad_id}, poll_signals); });
  });
}

}  // namespace

void bind_corpus(py::module_& module) {
  bind_files(module);
  py::class_<Corpus, std::shared_ptr<Corpus>>(module, "Corpus")
      .def(py::init([](std::vector<Shard> shards, std::optional<uint32_t> separator, bool first) {
        return std::make_shared<Corpus>(
            std::move(shards),
            separator ? std::optional(Separator{*separator, first}) : std::nullopt);
      }))
      .def_property_readonly("num_tokens", &Corpus::num_tokens)
      .def_property_readonly("num_documents", &Corpus::num_documents)
      .def_property_readonly("has_index", &Corpus::has_index)
      .def_property_readonly("width", &Corpus::width)
      .def("file_starts", &Corpus::file_starts)
      .def("place_of", &Corpus::place_of)
      .def("document_at",
           [](const Corpus& corpus, uint64_t position) {
             Reader reader;
             return corpus.document_at(reader, position);
           })
      .def("tokens", read_tokens)
      .def("document_starts", read_document_starts)
      .def("indexed",
           [](const Corpus& corpus) {
             return make_without_gil(
                 [&] { return std::make_shared<Corpus>(corpus.indexed(poll_signals)); });
           })
      .def("select", [](const Corpus& corpus, const Numbers& firsts, const Numbers& counts) {
        require(firsts.size() == counts.size(), "each range needs a start and a count");
        std::vector<Range> kept(firsts.size());
        for (size_t i = 0; i < kept.size(); ++i) kept[i] = {firsts.data()[i], counts.data()[i]};
        return make_without_gil([&] { return std::make_shared<Corpus>(corpus.select(kept)); });
      });
  bind_rows(module);
}

}  // namespace torchshards
