// Bindings of record caches.
#include "base/crc32c.h"
#include "python/binding.h"
#include "records/collator.h"
#include "records/record.h"

namespace torchshards {
namespace {

// Each field's name, kind, type name, shape and values. Those are a view of `record`: of their own
// type and shape if the type is in `types`, and else bytes.
py::list list_fields(const RecordPlace& place, const py::array& record, const py::dict& types) {
  const auto* data = static_cast<const uint8_t*>(record.data());
  std::vector<RecordField> fields;
  find_fields(place, data, record.nbytes(), fields);
  py::list list;
  for (const auto& [name, type_name, kind, item_bytes, shape, offset, bytes] : fields) {
    const py::object type = text_of(type_name);
    PyObject* known = PyDict_GetItem(types.ptr(), type.ptr());
    const py::dtype dtype =
        known ? py::dtype(py::reinterpret_borrow<py::object>(known)) : py::dtype::of<uint8_t>();
    if (known && dtype.itemsize() != item_bytes) place.throw_damaged("has a field of a wrong size");
    const py::object values = known ? array_over(dtype, shape, data + offset, record)
                                    : array_over(dtype, {bytes}, data + offset, record);
    list.append(py::make_tuple(text_of(name), static_cast<int>(kind), type,
                               known ? py::object(py::none()) : tuple_of(shape), values));
  }
  return list;
}

// Its bytes, its checksum, and its fields unless it is compressed.
py::tuple describe_record(const RecordPlace& place, const py::array& record,
                          const RecordHeader& header, const py::dict& types) {
  return py::make_tuple(record, header.checksum,
                        header.codec ? py::object(py::none()) : list_fields(place, record, types));
}

// A field is its name in UTF-8, kind, type name, item size, shape, and its values: a buffer, or the
// address of a tensor that the caller keeps alive.
py::bytes encode_record(int64_t key, const py::list& given) {
  std::vector<RecordField> fields;
  std::vector<const void*> values;
  fields.reserve(given.size());
  values.reserve(given.size());
  for (const py::handle item : given) {
    require(PyTuple_Check(item.ptr()) && PyTuple_GET_SIZE(item.ptr()) >= 6, "a field is a tuple");
    py::handle parts[6];
    std::copy_n(&PyTuple_GET_ITEM(item.ptr(), 0), 6, parts);
    RecordField& field = fields.emplace_back();
    field.name = parts[0].cast<std::string_view>();
    field.kind = static_cast<Kind>(parts[1].cast<uint8_t>());
    field.dtype = parts[2].cast<std::string_view>();
    field.bytes = field.item_bytes = parts[3].cast<uint32_t>();
    const auto shape = parts[4].cast<py::tuple>();
    field.shape.reserve(shape.size());
    for (const py::handle extent : shape) {
      field.bytes *= field.shape.emplace_back(extent.cast<uint64_t>());
    }
    if (PyLong_Check(parts[5].ptr())) {
      values.push_back(reinterpret_cast<const void*>(parts[5].cast<uintptr_t>()));
    } else {
      const Bytes bytes = bytes_of(parts[5]);
      require(size_t(bytes.end - bytes.start) == field.bytes, "the values must fill the shape");
      values.push_back(bytes.start);
    }
  }
  const size_t size = lay_out_record(fields, nullptr);
  py::bytes record(nullptr, size);
  auto* out = reinterpret_cast<uint8_t*>(PyBytes_AS_STRING(record.ptr()));
  lay_out_record(fields, out);
  for (size_t i = 0; i < fields.size(); ++i) {
    if (fields[i].bytes) std::memcpy(out + fields[i].offset, values[i], fields[i].bytes);
  }
  seal_record(out, size, key, size - sizeof(RecordHeader), 0);
  return record;
}

}  // namespace

void bind_records(py::module_& module) {
  module.def("crc32c", [](const py::buffer& data, uint32_t crc) {
    const Bytes bytes = bytes_of(data);
    return crc32c(bytes.start, bytes.end - bytes.start, crc);
  });
  module.def("encode_record", encode_record);
  module.def("seal_compressed", [](int64_t key, uint64_t body_bytes, const std::string& body) {
    std::string record = std::string(sizeof(RecordHeader), '\0') + body;
    seal_record(reinterpret_cast<uint8_t*>(record.data()), record.size(), key, body_bytes, 1);
    return py::bytes(record);
  });
  module.def("append_record", [](int data, int index, const py::bytes& record, bool durable) {
    const Bytes bytes = bytes_of(record);
    const size_t size = bytes.end - bytes.start;
    require(size >= sizeof(RecordHeader), "not a record");
    return make_without_gil([&] { return append_record(data, index, bytes.start, size, durable); });
  });
  // How many index entries are right, from the first on.
  module.def("count_intact", [](std::string_view entries) {
    size_t count = 0;
    for (IndexEntry entry; count < entries.size() / sizeof entry; ++count) {
      std::memcpy(&entry, entries.data() + count * sizeof entry, sizeof entry);
      if (!entry.is_intact()) break;
    }
    return count;
  });
  module.def("read_record", [](const std::string& path, int64_t key, uint64_t offset, uint64_t size,
                               const py::dict& types) {
    const RecordPlace place{path, key, offset, size};
    std::unique_ptr<uint8_t[]> room;
    uint8_t* start = nullptr;
    const RecordHeader header = make_without_gil([&] {
      return read_record(place, [&] {
        room.reset(new uint8_t[size + kRecordAlignment]);
        return start = room.get() + -reinterpret_cast<uintptr_t>(room.get()) % kRecordAlignment;
      });
    });
    const py::capsule owner(room.release(),
                            [](void* held) { delete[] static_cast<uint8_t*>(held); });
    const py::array_t<uint8_t> record(static_cast<py::ssize_t>(size), start, owner);
    return describe_record(place, record, header, types);
  });
  // Like read_record, for bytes that were downloaded.
  module.def("check_record",
             [](const std::string& path, int64_t key, uint64_t offset,
                const py::array_t<uint8_t, py::array::c_style>& record, const py::dict& types) {
               const RecordPlace place{path, key, offset, static_cast<uint64_t>(record.size())};
               return describe_record(place, record, check_record(place, record.data()), types);
             });
  module.def("record_fields",
             [](const std::string& path, int64_t key, uint64_t offset,
                const py::array_t<uint8_t, py::array::c_style>& record, const py::dict& types) {
               return list_fields({path, key, offset, 0}, record, types);
             });

  py::class_<RecordTable, std::shared_ptr<RecordTable>>(module, "RecordTable")
      .def(py::init([](std::vector<std::string> paths, const Numbers& rows, uint64_t handle,
                       uint64_t typical_bytes, bool all_packed) {
        require(rows.size() % 4 == 0, "a row is a key, a shard, an offset and a size");
        const auto* first = reinterpret_cast<const RecordTable::Entry*>(rows.data());
        return RecordTable{std::move(paths),
                           {first, first + rows.size() / 4},
                           in_memory(handle, typical_bytes),
                           all_packed};
      }));
  py::class_<WantedField>(module, "WantedField")
      .def(py::init<std::string, std::string, uint32_t, uint32_t, std::string,
                    std::vector<uint64_t>, std::vector<uint64_t>>());
  py::enum_<RecordOutput::Content>(module, "RecordContent")
      .value("values", RecordOutput::Content::kValues)
      .value("lengths", RecordOutput::Content::kLengths)
      .value("shapes", RecordOutput::Content::kShapes)
      .value("keys", RecordOutput::Content::kKeys)
      .value("row_ids", RecordOutput::Content::kRowIds)
      .value("source_ids", RecordOutput::Content::kSourceIds);
  py::class_<RecordOutput>(module, "RecordOutput")
      .def(py::init<std::string, RecordOutput::Content, size_t>());
  module.def(
      "record_request",
      [](const Request& rows, const std::vector<std::shared_ptr<RecordTable>>& sources,
         std::vector<WantedField> fields, std::vector<RecordOutput> outputs, uint64_t ahead) {
        return record_request(rows, {sources.begin(), sources.end()}, std::move(fields),
                              std::move(outputs), ahead);
      });
}

}  // namespace torchshards
