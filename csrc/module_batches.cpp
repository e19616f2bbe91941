// Bindings that hand batches to Python.
#include <utility>

#include "consumer.h"
#include "pipeline.h"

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
        consumer_(request, schedule, std::vector<Slot>(depth), threads) {}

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

// Narrow batches in the caller's (pinned) buffers, for a device to expand.
class StagedBatches {
 public:
  StagedBatches(const Request& request, const Schedule& schedule, std::vector<py::array> buffers,
                size_t threads)
      : buffers_(std::move(buffers)), consumer_(request, schedule, make_slots(request), threads) {}

  py::tuple take() {
    const uint64_t step = consumer_.take();
    const Slot& slot = consumer_.pipeline().slot(step);
    return py::make_tuple(step % buffers_.size(), slot.layout.rows, slot.layout.spans,
                          slot.layout.segment_starts, slot.layout.end, slot.width,
                          slot.num_segments, slot.max_seqlen);
  }

  void release() { consumer_.pipeline().ring().release(); }
  void close() { consumer_.close(); }

 private:
  std::vector<Slot> make_slots(const Request& request) {
    std::vector<Slot> slots;
    for (py::array& buffer : buffers_) {
      require(buffer.dtype().kind() == 'u', "a slot must hold plain bytes");
      require(buffer.flags() & py::array::c_style &&
                  static_cast<size_t>(buffer.nbytes()) >= request.max_slot_bytes() &&
                  reinterpret_cast<uintptr_t>(buffer.data()) % 16 == 0,
              "a slot must be contiguous, aligned and large enough");
      slots.push_back({buffer.mutable_data()});
    }
    return slots;
  }

  std::vector<py::array> buffers_;
  Consumer<Pipeline> consumer_;  // last: its threads write to the buffers
};

Request make_request(std::shared_ptr<Sources> sources, uint32_t batch_size,
                     const std::vector<size_t>& fields, bool max_seqlen, bool mask_boundaries,
                     bool resident, uint64_t fetch_ahead_bytes) {
  Request request{std::move(sources), batch_size};
  for (const size_t field : fields) request.fields.at(field) = true;
  request.max_seqlen = max_seqlen;
  request.mask_boundaries = mask_boundaries;
  request.resident = resident;
  request.fetch_ahead_bytes = fetch_ahead_bytes;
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
      .def(py::init([](const std::vector<std::shared_ptr<Rows>>& rows) {
        return std::make_shared<Sources>(
            std::vector<std::shared_ptr<const Rows>>(rows.begin(), rows.end()));
      }));
  py::class_<Request>(module, "Request")
      .def(py::init(&make_request), py::arg("sources"), py::arg("batch_size"), py::arg("fields"),
           py::arg("max_seqlen"), py::arg("mask_boundaries"), py::arg("resident"),
           py::arg("fetch_ahead_bytes"))
      .def_property_readonly("max_slot_bytes", &Request::max_slot_bytes);
  py::class_<HostBatches>(module, "HostBatches")
      .def(py::init<const Request&, const Schedule&, size_t, size_t, const py::dict&, py::object>())
      .def("next", &HostBatches::next)
      .def("close", &HostBatches::close);
  py::class_<StagedBatches>(module, "StagedBatches")
      .def(py::init<const Request&, const Schedule&, std::vector<py::array>, size_t>())
      .def("take", &StagedBatches::take)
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
