// Bindings that hand batches to Python.
#include "pipeline/pipeline.h"

#include <utility>

#include "python/consumer.h"

namespace torchshards {
namespace {

// Finished batches in host memory. Each field has a buffer of its own, so that keeping a batch's
// row_ids does not keep its tokens.
class HostBatches {
 public:
  // `fields` maps each name to its Field, or to None for max_seqlen. `wrap` makes the tensors.
  HostBatches(const Request& request, const Schedule& schedule, size_t depth, size_t threads,
              const py::dict& fields, py::object wrap)
      : batch_size_(request.batch_size),
        wrap_(std::move(wrap)),
        columns_(make_columns(request, fields)),
        consumer_(request, schedule, Output::kHostFields, std::vector<Slot>(depth), threads) {}

  py::dict next() {
    const uint64_t step = consumer_.take();
    Pipeline& pipeline = consumer_.pipeline();
    Slot& slot = pipeline.slot(step);
    py::dict batch;
    for (Column& column : columns_) {
      if (!column.field) {
        batch[column.name] = slot.max_seqlen;
        continue;
      }
      batch[column.name] = wrap_(hand_over(std::move(slot.fields[*column.field]), column, slot));
    }
    pipeline.ring().release();
    return batch;
  }

  void close() { consumer_.close(); }

 private:
  struct Column {
    py::object name;
    std::optional<Field> field;
    py::dtype dtype = py::dtype::of<int64_t>();
  };

  static std::vector<Column> make_columns(const Request& request, const py::dict& fields) {
    std::vector<Column> columns;
    std::array<bool, kFieldCount> named = {};
    for (const auto& [name, number] : fields) {
      Column& column = columns.emplace_back(Column{py::reinterpret_borrow<py::object>(name), {}});
      if (number.is_none()) continue;
      require(request.fields.at(number.cast<size_t>()), "a field that was not requested");
      const Field field = *(column.field = static_cast<Field>(number.cast<int>()));
      require(!std::exchange(named[field], true), "a field is named twice");
      if (element_bytes(field) == 1) column.dtype = py::dtype::of<bool>();
      if (element_bytes(field) == 4) column.dtype = py::dtype::of<int32_t>();
    }
    require(!request.resident, "only a device can hold the corpus");
    return columns;
  }

  py::array hand_over(BufferPool::Buffer buffer, const Column& column, const Slot& slot) const {
    void* data = buffer.get();
    const py::capsule owner = owner_of(std::move(buffer));
    std::vector<py::ssize_t> shape{*column.field == kCuSeqlens ? slot.num_segments + py::ssize_t{1}
                                                               : batch_size_};
    if (is_per_token(*column.field)) shape.push_back(slot.width);
    return py::array(column.dtype, std::move(shape), data, owner);
  }

  py::ssize_t batch_size_;
  py::object wrap_;
  std::vector<Column> columns_;
  Consumer<Pipeline> consumer_;
};

Output staged_output(bool narrow) { return narrow ? Output::kStagedNarrow : Output::kStagedFields; }

// Batches in the caller's (pinned) buffers: narrow, for a device to expand, or as finished fields.
class StagedBatches : public StagingConsumer<Pipeline> {
 public:
  StagedBatches(const Request& request, const Schedule& schedule, bool narrow,
                const std::vector<py::array>& buffers, size_t threads)
      : StagingConsumer({buffers.begin(), buffers.end()}, request, schedule, staged_output(narrow),
                        make_slots(request, narrow, buffers), threads) {}

  py::tuple take() {
    const Slot& slot = take_slot();
    const auto& [rows, spans, segment_starts, end] = slot.layout;
    return describe_taken(end, py::make_tuple(slot.width, slot.num_segments, slot.max_seqlen, rows,
                                              spans, segment_starts));
  }

 private:
  static std::vector<Slot> make_slots(const Request& request, bool narrow,
                                      std::vector<py::array> buffers) {
    require(narrow || !request.resident, "only a device can hold the corpus");
    std::vector<Slot> slots;
    for (py::array& buffer : buffers) {
      slots.push_back({staging_in(buffer, staging_bytes(request, staged_output(narrow)))});
    }
    return slots;
  }
};

py::array_t<uint8_t> narrow_bytes(const Sources& sources, size_t source, uint64_t start,
                                  uint32_t count) {
  py::array_t<uint8_t> bytes(py::ssize_t{count} * sources.token_bytes);
  uint8_t* out = bytes.mutable_data();
  without_gil([&] { sources.copy_narrow(source, {start, count}, out); });
  return bytes;
}

Request make_request(std::shared_ptr<Sources> sources, uint32_t batch_size,
                     const std::vector<size_t>& fields, bool max_seqlen, bool mask_boundaries,
                     bool resident, uint64_t fetch_ahead_bytes, uint32_t max_segments) {
  Request request{std::move(sources), batch_size};
  for (const size_t field : fields) request.fields.at(field) = true;
  request.max_seqlen = max_seqlen;
  request.mask_boundaries = mask_boundaries;
  request.resident = resident;
  request.fetch_ahead_bytes = fetch_ahead_bytes;
  request.max_segments = max_segments;
  request.validate();
  return request;
}

py::array_t<int64_t> fetch(Fetcher& fetcher, const Numbers& sources, const Numbers& ids) {
  require(sources.size() == ids.size(), "each row needs a source");
  const Draws draws{to_vector(ids),
                    std::vector<uint64_t>(ids.size()),
                    {sources.data(), sources.data() + sources.size()}};
  py::array_t<int64_t> rows({ids.size(), py::ssize_t{fetcher.length()}});
  int64_t* out = rows.mutable_data();
  without_gil([&] { fetcher.fetch(draws, out); });
  return rows;
}

}  // namespace

void bind_batches(py::module_& module) {
  py::class_<Sources, std::shared_ptr<Sources>>(module, "Sources")
      .def(py::init([](const std::vector<std::shared_ptr<Rows>>& rows,
                       std::vector<uint32_t> largest_ids) {
             return std::make_shared<Sources>(
                 std::vector<std::shared_ptr<const Rows>>(rows.begin(), rows.end()),
                 std::move(largest_ids));
           }),
           py::arg("rows"), py::arg("largest_ids") = std::vector<uint32_t>())
      .def("narrow_bytes", narrow_bytes);
  py::class_<Request>(module, "Request")
      .def(py::init(&make_request), py::arg("sources"), py::arg("batch_size"), py::arg("fields"),
           py::arg("max_seqlen"), py::arg("mask_boundaries"), py::arg("resident"),
           py::arg("fetch_ahead_bytes"), py::arg("max_segments") = 0)
      .def("staging_bytes",
           [](const Request& request, bool narrow) {
             return staging_bytes(request, staged_output(narrow));
           })
      .def("staged_field_offsets", staged_field_offsets);
  py::class_<HostBatches>(module, "HostBatches")
      .def(py::init<const Request&, const Schedule&, size_t, size_t, const py::dict&, py::object>())
      .def("next", &HostBatches::next)
      .def("close", &HostBatches::close);
  py::class_<StagedBatches>(module, "StagedBatches")
      .def(py::init<const Request&, const Schedule&, bool, const std::vector<py::array>&, size_t>())
      .def("take", &StagedBatches::take)
      .def("set_staging", &StagedBatches::set_staging)
      .def("release", &StagedBatches::release)
      .def("close", &StagedBatches::close);
  py::class_<Fetcher>(module, "Fetcher")
      .def(py::init([](std::shared_ptr<Sources> sources) {
        require(sources != nullptr, "a fetcher needs rows");
        return std::make_unique<Fetcher>(std::move(sources));
      }))
      .def("fetch", fetch);
}

}  // namespace torchshards
