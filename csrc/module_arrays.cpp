// Bindings of record caches and series.
#include "consumer.h"
#include "crc32c.h"
#include "record.h"
#include "record_batches.h"
#include "series_batches.h"

namespace torchshards {
namespace {

Pieces in_memory(uint64_t handle, uint64_t typical_bytes) {
  return {"", UINT64_MAX, std::clamp<uint64_t>(typical_bytes, 1, uint64_t{1} << 36), 0, handle};
}

py::object text_of(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), text.size(), "surrogatepass");
  if (!decoded) PyErr_Clear();
  return py::reinterpret_steal<py::object>(
      decoded ? decoded : PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

py::tuple tuple_of(const std::vector<uint64_t>& shape) {
  py::tuple tuple(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) tuple[axis] = shape[axis];
  return tuple;
}

class ArrayBatches {
 public:
  ArrayBatches(const ArrayRequest& request, const Schedule& schedule, size_t depth, size_t threads)
      : stagings_(depth), consumer_(request, schedule, depth, threads) {}

  // The slot, its memory unless that is its staging, the bytes used, the arrays and the texts.
  py::tuple take() {
    taken_ = consumer_.take();
    ArrayPipeline::Slot& slot = consumer_.pipeline().slot(*taken_);
    py::object memory = py::none();
    if (uint8_t* data = static_cast<uint8_t*>(slot.buffer.get())) {
      memory = py::array_t<uint8_t>(static_cast<py::ssize_t>(slot.layout.bytes), data,
                                    owner_of(std::move(slot.buffer)));
    }
    py::dict arrays, texts;
    for (const auto& [name, dtype, shape, offset, bytes] : slot.layout.arrays) {
      arrays[text_of(name)] = py::make_tuple(dtype, tuple_of(shape), offset, bytes);
    }
    for (const auto& [name, rows] : slot.layout.texts) {
      py::list list(rows.size());
      for (size_t i = 0; i < rows.size(); ++i) list[i] = rows[i] ? text_of(*rows[i]) : py::none();
      texts[text_of(name)] = list;
    }
    return py::make_tuple(*taken_ % stagings_.size(), memory, slot.layout.bytes, arrays, texts);
  }

  // For the slot that was just taken.
  void set_staging(py::array_t<uint8_t, py::array::c_style> staging) {
    require(taken_ && reinterpret_cast<uintptr_t>(staging.data()) % 16 == 0,
            "a slot must be taken, and its staging aligned");
    ArrayPipeline::Slot& slot = consumer_.pipeline().slot(*taken_);
    slot.staging = staging.mutable_data();
    slot.capacity = staging.size();
    stagings_[*taken_ % stagings_.size()] = std::move(staging);
  }

  void release() {
    taken_.reset();
    consumer_.pipeline().ring().release();
  }
  void close() { consumer_.close(); }

 private:
  std::vector<py::object> stagings_;
  std::optional<uint64_t> taken_;
  Consumer<ArrayPipeline> consumer_;  // last: its threads write to the stagings
};

py::list list_fields(const RecordPlace& place, const uint8_t* record, size_t size) {
  std::vector<RecordField> fields;
  find_fields(place, record, size, fields);
  py::list list;
  for (const auto& [name, dtype, kind, item_bytes, shape, offset, bytes] : fields) {
    list.append(py::make_tuple(text_of(name), static_cast<int>(kind), text_of(dtype),
                               tuple_of(shape), offset, bytes));
  }
  return list;
}

void bind_records(py::module_& module) {
  module.def("crc32c", [](const py::sequence& parts) {
    uint32_t crc = 0;
    for (const py::handle part : parts) {
      const Bytes bytes = bytes_of(part);
      crc = crc32c(bytes.start, bytes.end - bytes.start, crc);
    }
    return crc;
  });
  // Of index entries, which end in a checksum of the rest: how many are right, from the first on.
  module.def("count_intact", [](const py::buffer& entries, size_t entry_bytes) {
    const Bytes bytes = bytes_of(entries);
    require(entry_bytes > 4, "an entry holds more than its checksum");
    size_t count = 0;
    for (const uint8_t* at = bytes.start; size_t(bytes.end - at) >= entry_bytes;
         at += entry_bytes) {
      const uint32_t crc = crc32c(at, entry_bytes - 4);
      if (std::memcmp(&crc, at + entry_bytes - 4, 4) != 0) break;
      ++count;
    }
    return count;
  });
  // Its bytes, and its fields unless it is compressed.
  module.def("read_record", [](const std::string& path, int64_t key, uint64_t offset,
                               uint64_t size) {
    const RecordPlace place{path, key, offset, size};
    std::unique_ptr<uint8_t[]> room;
    uint8_t* record = nullptr;
    const RecordHeader header = make_without_gil([&] {
      return read_record(place, [&] {
        room.reset(new uint8_t[size + kRecordAlignment]);
        return record = room.get() + -reinterpret_cast<uintptr_t>(room.get()) % kRecordAlignment;
      });
    });
    const py::capsule owner(room.release(),
                            [](void* held) { delete[] static_cast<uint8_t*>(held); });
    return py::make_tuple(py::array_t<uint8_t>(static_cast<py::ssize_t>(size), record, owner),
                          header.codec ? py::object(py::none()) : list_fields(place, record, size));
  });
  module.def("record_fields",
             [](const std::string& path, int64_t key, uint64_t offset, const py::buffer& record) {
               const Bytes bytes = bytes_of(record);
               return list_fields({path, key, offset, 0}, bytes.start, bytes.end - bytes.start);
             });

  py::class_<RecordSource, std::shared_ptr<RecordSource>>(module, "RecordSource")
      .def(py::init([](std::vector<std::string> paths, const Numbers& rows, uint64_t handle,
                       uint64_t typical_bytes, bool all_packed) {
        require(rows.size() % 4 == 0, "a row is a key, a shard, an offset and a size");
        const auto* first = reinterpret_cast<const RecordSource::Entry*>(rows.data());
        return RecordSource{std::move(paths),
                            {first, first + rows.size() / 4},
                            in_memory(handle, typical_bytes),
                            all_packed};
      }));
  py::class_<WantedField>(module, "WantedField")
      .def(py::init<std::string, std::string, uint32_t, uint32_t, std::string, uint64_t>());
  module.def("record_request", [](const std::vector<std::shared_ptr<RecordSource>>& sources,
                                  std::vector<WantedField> fields, uint64_t ahead) {
    return record_request({sources.begin(), sources.end()}, std::move(fields), ahead);
  });
}

template <class Value>
py::array values_of(Reader& reader, const SeriesRow& row) {
  py::array_t<Value> values({row.channels(), row.length()});
  Value* out = values.mutable_data();
  for (uint64_t channel = 0; channel < row.channels(); ++channel) {
    row.copy(reader, channel, 0, row.length(), out + channel * row.length());
  }
  return values;
}

void bind_series(py::module_& module) {
  py::class_<ListLevel>(module, "ListLevel").def(py::init<uint32_t, uint64_t>());
  py::class_<SeriesColumn>(module, "SeriesColumn")
      .def(py::init<std::string, std::string, uint32_t, bool>());
  py::class_<SeriesBlock>(module, "SeriesBlock")
      .def(py::init<std::string, std::shared_ptr<File>, std::vector<std::pair<uint64_t, uint64_t>>,
                    uint64_t, ListLevel, ListLevel, uint32_t>());
  py::class_<SeriesSource, std::shared_ptr<SeriesSource>>(module, "SeriesSource")
      .def(py::init([](std::vector<SeriesBlock> blocks, std::vector<SeriesColumn> columns,
                       uint64_t handle, uint64_t largest_bytes) {
        return SeriesSource(std::move(blocks), std::move(columns),
                            in_memory(handle, largest_bytes));
      }))
      .def("blocks",
           [](const SeriesSource& source) {
             auto blocks = std::make_shared<Blocks>();
             for (size_t i = 0; i < source.blocks.size(); ++i) {
               blocks->push_back({source.first_rows[i], source.blocks[i].rows});
             }
             return BlockList{blocks};
           })
      .def("values", [](const SeriesSource& source, uint64_t number) {
        Reader reader;
        SeriesRow row;
        without_gil([&] { row.locate(reader, source, number); });
        return row.value_bytes() == 4 ? values_of<float>(reader, row)
                                      : values_of<double>(reader, row);
      });
  py::class_<CutSeries>(module, "CutSeries")
      .def(py::init(
          [](std::shared_ptr<SeriesSource> source, unsigned keep, std::vector<size_t> columns) {
            require(keep <= static_cast<unsigned>(Keep::kRandom), "no such way to crop");
            return CutSeries{std::move(source), static_cast<Keep>(keep), std::move(columns)};
          }));
  py::class_<SeriesShape>(module, "SeriesShape")
      .def(py::init<uint64_t, uint64_t, bool, bool, bool, bool>(), py::arg("length"),
           py::arg("channels"), py::arg("bfloat16"), py::arg("values"), py::arg("observed"),
           py::arg("compact"));
  module.def("series_request", series_request);
}

}  // namespace

void bind_arrays(py::module_& module) {
  py::class_<ArrayRequest>(module, "ArrayRequest");
  py::class_<ArrayBatches>(module, "ArrayBatches")
      .def(py::init<const ArrayRequest&, const Schedule&, size_t, size_t>())
      .def("take", &ArrayBatches::take)
      .def("set_staging", &ArrayBatches::set_staging)
      .def("release", &ArrayBatches::release)
      .def("close", &ArrayBatches::close);
  bind_records(module);
  bind_series(module);
}

}  // namespace torchshards
